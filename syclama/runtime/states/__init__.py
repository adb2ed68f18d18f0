"""What layers keep between passes. Only this package knows a cache from a window or a recurrent state."""

from graphs.recurrent import DeltaShape
from sycl_backend import DeviceFacts
from syclama.layers.network import AttentionState, Network
from syclama.runtime.settings import Settings
from syclama.runtime.states.paged import PAGE_SIZE, PagedState, cache_shape
from syclama.runtime.states.recurrent import RecurrentState
from syclama.runtime.states.state import State

__all__ = ["PAGE_SIZE", "PagedState", "RecurrentState", "State", "cache_shape", "states_for"]


def states_for(network: Network, facts: DeviceFacts, settings: Settings) -> list[State]:
    """Those that the layers on one device declare."""
    share = network.weights.share
    own = {layer: state for layer, state in enumerate(network.states) if share.runs(layer)}
    attending = {layer: state for layer, state in own.items() if isinstance(state, AttentionState)}
    states: list[State] = [
        PagedState({layer: s for layer, s in attending.items() if s.window == window}, facts, settings, share)
        for window in dict.fromkeys(state.window for state in attending.values())
    ]
    recurrent = {layer: state for layer, state in own.items() if isinstance(state, DeltaShape)}
    return states + ([RecurrentState(recurrent, settings)] if recurrent else [])
