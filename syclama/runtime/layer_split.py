"""Divides a model's layers among several cards (`-sm layer`).

A "cut" is the index of the first layer of any card but the first. The "shares" are those of `-ts`. As in llama.cpp,
they divide the layers that are not on the CPU, and the output layer counts as one more.
"""

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from itertools import accumulate, pairwise
from math import ceil, inf

from gguf_io import GGUFFile
from sycl_backend import Error, footprint
from syclama.layers.network import AttentionState, Network
from syclama.models import declare_network
from syclama.runtime.cards import Card
from syclama.runtime.expert_cache.sizing import cached_layers
from syclama.runtime.memory_plan import MemoryPlan
from syclama.weights.shard import Offload, Shard, layer_of


def _source_layer(network: Network, layer: int) -> int | None:
    """Return the earlier layer whose cache this one reads, if it has none of its own."""
    state = network.states[layer]
    return state.kv_source_layer if isinstance(state, AttentionState) else None


def allowed_cuts(network: Network, n_cpu_layers: int) -> list[int]:
    """Return the cuts that leave each card a cache or a recurrent state, and that part no layers which share one."""
    layers = range(n_cpu_layers, len(network.states))
    sources = [source for layer in layers if (source := _source_layer(network, layer)) is not None]
    # The layers that read another's cache come last, and so belong to the last card.
    highest = min([*sources, network.last_stateful_layer])
    return [layer for layer in layers if network.states[layer] and layer <= highest][1:]


def cuts_for(network: Network, n_cpu_layers: int, shares: Sequence[float]) -> list[int]:
    """Return the allowed cuts that are nearest to `shares`. Each card gets at least one layer."""
    candidates = allowed_cuts(network, n_cpu_layers)
    if len(candidates) < len(shares) - 1:
        raise Error(
            f"{network.weights.file.path}: its layers can be divided among at most {len(candidates) + 1} of the "
            f"{len(shares)} devices; name fewer with -dev{', or raise -ngl' if n_cpu_layers else ''}"
        )
    n_units = len(network.states) + 1 - n_cpu_layers
    # Decimal fractions are exact here, so that 0.1,0.2 gives what 1,2 does.
    *totals, total = accumulate(Fraction(str(share)) for share in shares)
    cuts = []
    for index, before in enumerate(totals):
        wanted = n_cpu_layers + ceil(n_units * before / total)
        n_later_cuts = len(totals) - 1 - index
        distances = {cut: abs(cut - wanted) for cut in candidates[: len(candidates) - n_later_cuts]}
        cuts.append(min(distances, key=distances.__getitem__))
        candidates = [cut for cut in candidates if cut > cuts[-1]]
    return cuts


def declare_on_cards(file: GGUFFile, cards: Sequence[Card], cuts: Sequence[int], offload: Offload) -> Network:
    """Declare each card's layers. Return the last card's network, which has the others as its `earlier_cards`."""
    stages = []
    for card, first, end in zip(cards, [0, *cuts], [*cuts, None], strict=True):
        stages.append(declare_network(file, card.facts, Shard(offload=offload, first_layer=first, end_layer=end)))
    *earlier, last = stages
    for stage, card in zip(earlier, cards, strict=False):
        stage.card = card.device
    last.earlier_cards = tuple(earlier)
    return last


def describe_card(stage: Network) -> str:
    """Name a card for the user, with its layers if it shares the model with other cards."""
    shard = stage.weights.shard
    name = stage.weights.facts.hardware.describe()
    if shard.is_last and not stage.earlier_cards:
        return name
    return f"{name} for {describe_layers(stage)}"


def describe_layers(stage: Network) -> str:
    layers = list(filter(stage.weights.shard.runs_layer, stage.layers))
    return f"layers {layers[0]} to {layers[-1]}" if len(layers) > 1 else f"layer {layers[0]}"


def shares_of(network: Network) -> tuple[int, ...]:
    """Return the shares that give a network's cuts, as numbers of layers."""
    cuts = [stage.weights.shard.first_layer for stage in (*network.earlier_cards, network)][1:]
    return _shares_between(network, cuts)


def _shares_between(network: Network, cuts: Sequence[int]) -> tuple[int, ...]:
    ends = [network.weights.shard.offload.n_layers, *cuts, len(network.states) + 1]
    return tuple(end - first for first, end in pairwise(ends))


def _bytes_by_layer(plan: MemoryPlan) -> Counter[int]:
    """Return the bytes that each of a card's layers takes with it if it moves: its weights and its cache."""
    network = plan.network
    sizes = Counter[int]()
    for name, tensor in network.weights.file.tensors.items():
        layer = layer_of(name)
        if layer is not None and layer < len(network.states) and plan.shard.holds(name):
            sizes[layer] += tensor.nbytes
    for state in plan.states:
        owners = [layer for layer in state.layers if _source_layer(network, layer) is None]
        sizes.update(dict.fromkeys(owners, footprint(state.buffers) // len(owners)))
    return sizes


def balanced_shares(memory_plan: MemoryPlan, spare_by_card: Sequence[int], reserved_bytes: int = 0) -> tuple[int, ...]:
    """Return the shares with which the fullest card uses the smallest part of the memory that it may.

    `memory_plan` has the layers on the same cards, cut anywhere, and leaves them `spare_by_card`. The workspace, the
    output layer and a draft head stay where they are. A cache of experts, with `reserved_bytes` more than the plan has
    for it, goes with the layers that it serves.
    """
    plans = [*memory_plan.earlier_cards, memory_plan]
    by_layer = Counter[int]()
    fixed_bytes = []
    usable_bytes = []
    for plan, spare_bytes in zip(plans, spare_by_card, strict=True):
        sizes = _bytes_by_layer(plan)
        by_layer.update(sizes)
        planned_bytes = plan.weights_bytes + plan.kv_bytes + plan.workspace_bytes
        fixed_bytes.append(planned_bytes - sizes.total() - plan.expert_cache_bytes)
        usable_bytes.append(planned_bytes + spare_bytes)
    expert_cache_bytes = reserved_bytes + sum(plan.expert_cache_bytes for plan in plans)
    served = [layer for plan in plans for layer in cached_layers(plan.network)]
    by_layer.update({layer: expert_cache_bytes // len(served) for layer in served})
    first_layer = memory_plan.shard.offload.n_layers
    n_layers = len(memory_plan.network.states)
    bytes_before = list(accumulate((by_layer[layer] for layer in range(n_layers)), initial=0))
    candidates = allowed_cuts(memory_plan.network, first_layer)

    def load(card: int, first: int, end: int) -> float:
        return (fixed_bytes[card] + bytes_before[end] - bytes_before[first]) / max(usable_bytes[card], 1)

    @cache
    def best(card: int, first: int) -> tuple[float, tuple[int, ...]]:
        """Return the least load of the fullest card from `card` on, and the cuts that give it."""
        if card == len(plans) - 1:
            return load(card, first, n_layers), ()
        choices = []
        for cut in candidates:
            if cut > first:
                later_load, later_cuts = best(card + 1, cut)
                choices.append((max(load(card, first, cut), later_load), (cut, *later_cuts)))
        return min(choices, default=(inf, ()))

    _, cuts = best(0, first_layer)
    return _shares_between(memory_plan.network, cuts)
