"""The default of `-ub` on a GPU, and on a CPU that prefills in int8, which is the largest batch that memory allows.

A large batch shares each weight among more tokens. That matters most in a MoE model, where an expert gets only a small
part of the batch, and in int8, where each batch requantizes all weights. A batch costs workspace, and cache too: a
sliding window and the FP16 copies of a quantized cache's last positions must each hold a whole batch.
"""

from dataclasses import replace
from math import prod

from graphs.int8 import Int8Prefill
from sycl_backend import DeviceFacts
from syclama.layers.network import Network
from syclama.notices import note
from syclama.options import LARGEST_DEFAULT_N_UBATCH, LARGEST_STREAMED_N_UBATCH
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.room import Room, draft_plan, fits, fits_with_others
from syclama.runtime.settings import ContextSettings
from syclama.weights.shard import belongs_to_experts

_SMALLEST_BATCH = 64
# With this many tokens, requantizing takes a CPU about a twentieth of a matmul's time, so more would gain little.
_LARGEST_CPU_BATCH = 2048
# In the time that one byte crosses the link, a card does about this much arithmetic: 60 TFLOP/s against 12 GB/s.
_FLOPS_PER_LINK_BYTE = 5000
# A batch grows past the usual limit only if the link would take this many times as long as the card at that limit.
_LINK_BOUND = 1.5


def _n_active_weights(network: Network) -> float:
    """Count the weights of the layers that one token is multiplied with."""
    hparams = network.hparams
    share_of_experts = hparams.size_or_zero("expert_used_count") / max(hparams.size_or_zero("expert_count"), 1)
    return sum(
        prod(tensor.shape) * (share_of_experts if belongs_to_experts(name) else 1)
        for name, tensor in network.weights.file.tensors.items()
        if name.startswith("blk.")
    )


def tokens_as_slow_as_the_link(network: Network, streamed_bytes: int) -> float:
    """Estimate the batch that a card multiplies in the time that `streamed_bytes` take to reach it."""
    return streamed_bytes * _FLOPS_PER_LINK_BYTE / (2 * _n_active_weights(network))


def larger_batches(
    network: Network, facts: DeviceFacts, settings: ContextSettings, streamed_bytes: int = 0
) -> list[int]:
    """List the batch sizes that may replace the one in `settings` on a GPU, the largest first."""
    # Without XMX a larger batch is no faster, and its launches would come near the driver's time limit.
    if facts.hardware.kind != "gpu" or not facts.hardware.xmx:
        return []
    most = LARGEST_DEFAULT_N_UBATCH
    if streamed_bytes and settings.n_ctx >= LARGEST_STREAMED_N_UBATCH:
        is_link_bound = tokens_as_slow_as_the_link(network, streamed_bytes) > _LINK_BOUND * most
        most = LARGEST_STREAMED_N_UBATCH if is_link_bound else most
    return _sizes_up_to(min(settings.n_ctx, most), network, settings)


def _larger_cpu_batches(memory_plan: MemoryPlan) -> list[int]:
    """List the same for a CPU. Only its int8 matmul gains from them, and no context is shortened for them."""
    if all(case.int8 == Int8Prefill.OFF for case in memory_plan.matmuls):
        return []
    settings = memory_plan.settings
    return _sizes_up_to(min(settings.n_ctx, _LARGEST_CPU_BATCH), memory_plan.network, settings)


def _sizes_up_to(most: int, network: Network, settings: ContextSettings) -> list[int]:
    # All ranks take rank 0's sizes, and rank 0 does not know how much memory the others have.
    if network.weights.shard.size > 1:
        return []
    sizes = []
    size = min(settings.n_ubatch_limit or 0, most)
    while size > settings.n_ubatch:
        sizes.append(size)
        size = 1 << (size - 1).bit_length() - 1  # This is the next lower power of two.
    return sizes


def with_largest_batch(memory_plan: MemoryPlan, room: Room) -> MemoryPlan:
    """Return the plan with the largest batch that leaves a margin of memory, or else the plan as it is."""
    network = memory_plan.network
    facts = memory_plan.facts
    settings = memory_plan.settings
    cards = [plan.graph_builder.streaming for plan in memory_plan.per_device]
    sizes = larger_batches(network, facts, settings, sum(card.link_bytes for card in cards if card))
    if facts.hardware.kind == "cpu":
        sizes = _larger_cpu_batches(memory_plan)
        # A CPU is slow enough that answers which stream beside a prompt must not wait for more of its tokens.
        settings = replace(settings, max_shared_prefill=settings.n_shared_prefill)
    for n_ubatch in sizes:
        settings = replace(settings, n_ubatch=n_ubatch)
        larger = MemoryPlan(network, facts, settings)
        if fits_with_others(larger, draft_plan(larger), room, with_margin=True):
            return larger
    return memory_plan


def with_batch_that_fits(memory_plan: MemoryPlan, room: Room) -> MemoryPlan:
    """Return the plan with a smaller batch, if the context would not fit on a GPU in any other way."""
    network = memory_plan.network
    facts = memory_plan.facts
    settings = memory_plan.settings
    if settings.n_ubatch_limit is None or facts.hardware.kind != "gpu" or fits(memory_plan, room):
        return memory_plan
    least = settings.without_optional_parts()
    while not fits(MemoryPlan(network, facts, least), room):
        n_ubatch = max(least.n_ubatch // 2, settings.min_n_ubatch)
        # Each slot needs a row in every batch.
        if not max(_SMALLEST_BATCH, settings.n_slots) <= n_ubatch < least.n_ubatch:
            return memory_plan
        least = replace(least, n_ubatch=n_ubatch)
    if least.n_ubatch == settings.n_ubatch:
        return memory_plan
    note(f"batches have {least.n_ubatch} tokens, since larger ones would not fit in memory")
    return MemoryPlan(network, facts, replace(settings, n_ubatch=least.n_ubatch, n_ubatch_limit=None))
