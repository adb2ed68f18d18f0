"""What layers keep between passes. Only this package knows a cache from a window or a recurrent state."""

from collections.abc import Sequence

from graphs.recurrent import DeltaShape
from sycl_backend import DeviceFacts
from syclama.layers.network import AttentionState, Network
from syclama.runtime.settings import ContextSettings
from syclama.runtime.states.borrowed import BorrowedState
from syclama.runtime.states.paged import PAGE_SIZE, PagedState, cache_shape
from syclama.runtime.states.recurrent import RecurrentState
from syclama.runtime.states.state import State

__all__ = ["PAGE_SIZE", "PagedState", "RecurrentState", "State", "cache_shape", "states_for"]


def states_for(
    network: Network, facts: DeviceFacts, settings: ContextSettings, lent: Sequence[State] = ()
) -> list[State]:
    """Those that the layers on one device declare. A draft head may read those that its model has `lent`."""
    shard = network.weights.shard
    own = {layer: state for layer, state in enumerate(network.states) if shard.runs_layer(layer)}
    attending = {layer: state for layer, state in own.items() if isinstance(state, AttentionState)}
    lenders, states = {state.window: state for state in lent if isinstance(state, PagedState)}, list[State]()
    for window in dict.fromkeys(state.window for state in attending.values()):
        alike = {layer: state for layer, state in attending.items() if state.window == window}
        states.append(
            BorrowedState(alike, lenders[window], settings)
            if network.uses_target_cache
            else PagedState(alike, facts, settings, shard)
        )
    recurrent = {layer: state for layer, state in own.items() if isinstance(state, DeltaShape)}
    return states + ([RecurrentState(recurrent, settings)] if recurrent else [])
