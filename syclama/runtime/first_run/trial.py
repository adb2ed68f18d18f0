"""Sends batches through one layer of each kind on a card, until an operation differs from the CPU device's."""

from collections.abc import Hashable
from typing import NamedTuple

from sycl_backend import Device, DeviceFacts
from syclama.layers.block_drafter import BlockDrafter
from syclama.runtime.first_run.batches import Batch, covering_batches, graphs_of, long_context
from syclama.runtime.first_run.block_drafter import check_block_drafter
from syclama.runtime.first_run.comparison import MAX_FULLY_COMPARED_ROWS, Mismatch
from syclama.runtime.first_run.expert_cache import check_expert_cache
from syclama.runtime.first_run.layers import one_layer_of_each_kind
from syclama.runtime.first_run.operations import Launched, operations_in
from syclama.runtime.first_run.pair import Pair
from syclama.runtime.first_run.replay import Replay
from syclama.runtime.first_run.sampling import check_sampling
from syclama.runtime.first_run.vocabulary import check_vocabulary_subsets
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.states import PAGE_SIZE

_N_DECODE_STEPS = 3


class Passed(NamedTuple):
    """The outcome of a trial in which every operation was right."""

    n_comparisons: int
    launched: frozenset[Launched]
    worst_excess: float  # The largest error was this share of its limit.


class Failed(NamedTuple):
    """The first operation of a trial that was wrong. It holds no device memory."""

    name: str
    identity: Hashable
    launched: tuple[Launched, ...]
    suspects: tuple[Launched, ...]  # The fault is likely to lie in one of these.
    excess: float  # The error was this many times its limit.
    batch: Batch
    memory_plan: MemoryPlan

    def launched_with(self, facts: DeviceFacts) -> set[tuple[Launched, ...]]:
        """Return what the operation would launch for the same batch on a device with other `facts`."""
        self.memory_plan.attention.facts = facts
        operations = (each for graph in graphs_of(self.memory_plan, self.batch) for each in operations_in(graph))
        return {each.launched for each in operations if each.identity == self.identity}


def run_trial(
    card: Device, memory_plan: MemoryPlan, facts: DeviceFacts, seed: int, replay: Replay | None = None
) -> Passed | Failed:
    """Try the plan's model, and then its draft head, with the kernels that `facts` choose."""
    pairs = [Pair(card, one_layer_of_each_kind(memory_plan), facts, memory_plan.settings, seed)]
    if head := memory_plan.head:
        pairs.append(Pair(card, head.network, facts, head.settings, seed, target=pairs[0]))
    for pair in pairs:
        pair.builder.replay = replay
        if failed := _try(pair, memory_plan):
            return failed
    comparisons = [pair.comparison for pair in pairs]
    return Passed(
        n_comparisons=sum(each.n_comparisons for each in comparisons),
        launched=frozenset(launched for each in comparisons for launched in each.passed),
        worst_excess=max(each.worst_excess for each in comparisons),
    )


def _try(pair: Pair, users_plan: MemoryPlan) -> Failed | None:
    before_batch: list[Launched] = []
    try:
        if pair.executor.samples_on_device:
            check_sampling(pair)
        if _generate(pair) and (before_batch := pair.lose_exact_ends()):
            pair.forward((1,))
            pair.comparison.passed.update(before_batch)
            before_batch = []
        for batch in covering_batches(pair.full_plan):
            _run_batch(pair, batch)
        if isinstance(pair.network, BlockDrafter):
            check_block_drafter(pair, pair.network)
        if pair.plan.uses_vocabulary_subsets:
            check_vocabulary_subsets(pair)
        if not pair.target:
            check_expert_cache(pair.executor.device, users_plan, pair.plan.facts, pair.comparison, pair.random)
    except Mismatch as mismatch:
        launched = (*mismatch.launched, *before_batch)
        unproven = tuple(each for each in launched if each not in pair.comparison.passed)
        return Failed(
            name=mismatch.name,
            identity=mismatch.identity,
            launched=mismatch.launched,
            suspects=unproven or launched,
            excess=mismatch.excess,
            batch=pair.latest,
            memory_plan=pair.full_plan,
        )
    return None


def _generate(pair: Pair) -> bool:
    """Prefill, decode, verify a draft and take part of it back. Return False if the context cannot do that."""
    settings = pair.plan.settings
    n_verified = min(settings.n_draft + 1, settings.n_ubatch)
    # The last token is for the step after the exact ends were lost.
    n_prompt = min(long_context(pair.network, settings), settings.n_ctx - _N_DECODE_STEPS - n_verified - 1)
    if n_prompt < 1 or pair.network.uses_target_cache:
        return False
    pair.prefill(n_prompt)
    for _ in range(_N_DECODE_STEPS):
        pair.forward((1,))
    if n_verified > 1:
        pair.forward((n_verified,))
        pair.cache.truncate(pair.cache.length() - n_verified // 2)
        pair.forward((1,))
    return True


def _run_batch(pair: Pair, batch: Batch) -> None:
    """Run a batch whose sequences are forks of sequence 0, which is kept from the batch before if its length suits."""
    # A sequence may need a copy of its last page, and may leave another almost empty.
    room = pair.plan.settings.n_ctx - sum(batch.rows) - 2 * PAGE_SIZE * (len(batch.rows) - 1)
    longest = min(batch.planned_length - max(batch.rows), room)
    shortest = min(batch.n_before, longest)
    owner = pair
    if pair.target and pair.network.uses_target_cache:  # The target must have the batch's own positions too.
        owner = pair.target
        shortest = max(shortest, 0) + max(batch.rows)
        longest = max(longest, 0) + max(batch.rows)
    if not shortest <= owner.cache.length() <= longest:
        owner.prefill(shortest)

    forks = range(1, len(batch.rows))
    if owner.cache.length():
        for seq_id in forks:
            owner.cache.fork(0, seq_id)
    if pair.cache.has_room(dict(enumerate(batch.rows))):
        pair.forward(batch.rows, batch.planned_length)
    for seq_id in forks:
        owner.cache.free(seq_id)
    if pair.network.is_encoder or sum(batch.rows) > MAX_FULLY_COMPARED_ROWS:
        pair.cache.free(0)
