"""What layers keep between batches: a KV cache, a sliding window of one, or a recurrent state.

All kinds implement `LayerState`, so that the cache manager can treat them alike.
"""

from collections.abc import Sequence

from graphs.cache.exact_ends import IsExact
from graphs.recurrent import DeltaShape
from sycl_backend import DeviceFacts
from syclama.layers.network import AttentionState, Network
from syclama.runtime.settings import ContextSettings
from syclama.runtime.states.borrowed import BorrowedState
from syclama.runtime.states.indexed import IndexedState
from syclama.runtime.states.paged import PAGE_SIZE, PagedState, cache_shape
from syclama.runtime.states.recurrent import RecurrentState
from syclama.runtime.states.state import LayerState, PageCounts, SavedTensor, in_file_order

__all__ = [
    "PAGE_SIZE",
    "IndexedState",
    "IsExact",
    "LayerState",
    "PageCounts",
    "PagedState",
    "RecurrentState",
    "SavedTensor",
    "cache_shape",
    "in_file_order",
    "states_for",
]


def states_for(
    network: Network, facts: DeviceFacts, settings: ContextSettings, target_states: Sequence[LayerState] = ()
) -> list[LayerState]:
    """Make the states of the layers on one device: one for each size of window, and one for all recurrent layers.

    A draft head that has no cache of its own reads `target_states`, which are those of the model that it drafts for.
    """
    shard = network.weights.shard
    attention_by_window: dict[int | None, dict[int, AttentionState]] = {}
    recurrent: dict[int, DeltaShape] = {}
    for layer, declared in enumerate(network.states):
        if not shard.runs_layer(layer):
            continue
        if isinstance(declared, AttentionState):
            attention_by_window.setdefault(declared.window, {})[layer] = declared
        elif isinstance(declared, DeltaShape):
            recurrent[layer] = declared

    target_by_window = {state.window: state for state in target_states if isinstance(state, PagedState)}
    states: list[LayerState] = []
    for window, layers in attention_by_window.items():
        if network.uses_target_cache:
            states.append(BorrowedState(layers, target_by_window[window], settings))
        elif any(declared.indexer for declared in layers.values()):
            states.append(IndexedState(layers, facts, settings, shard))
        else:
            states.append(PagedState(layers, facts, settings, shard))
    if recurrent:
        ngrams = {layer: weights.shape for layer, weights in network.ngrams.items() if layer in recurrent}
        states.append(RecurrentState(recurrent, ngrams, settings))
    return states
