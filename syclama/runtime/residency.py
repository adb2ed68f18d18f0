"""Leaves the weights that do not fit in host memory mapped from their file, and guards the batches that read them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from sycl_backend import Device
from syclama.layers.network import Network
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.room import Room
from syclama.weights import Weights

# The larger of these is left for the compiler, other programs, and the pages of the mapped weights themselves.
_MARGIN_BYTES = 512 << 20
_MARGIN_FRACTION = 0.05


def with_weights_that_fit(memory_plan: MemoryPlan, room: Room) -> MemoryPlan:
    """Map the weights that do not fit beside the context, and return the plan that follows from it."""
    has_changed = False
    for plan in memory_plan.per_device:
        weights = plan.network.weights
        # The other ranks make no plan of their own before they load.
        if plan.shard.size == 1 and weights.mapped.more_bytes:
            has_changed |= _map_what_does_not_fit(weights, room(plan), plan.kv_bytes + plan.workspace_bytes)
    return MemoryPlan(memory_plan.network, memory_plan.facts, memory_plan.settings) if has_changed else memory_plan


def leave_room_for_contexts(weights: Weights, device: Device) -> None:
    """Map what does not fit, of weights that are loaded before any context is planned."""
    _map_what_does_not_fit(weights, device.free_bytes() - weights.nbytes, min(_MARGIN_BYTES, weights.nbytes // 8))


def _map_what_does_not_fit(weights: Weights, room_bytes: int, context_bytes: int) -> bool:
    """`room_bytes` are left beside the resident weights, and may be negative. Return whether any more were mapped."""
    mappable = weights.mapped.more_bytes
    if context_bytes > room_bytes + mappable:
        context_bytes = 0  # Mapping cannot save this context. The error then names one that fits.
    margin = max(_MARGIN_BYTES, int(_MARGIN_FRACTION * (room_bytes + weights.nbytes)))
    # A small model could never free the margin, so it stays resident for as long as it fits at all.
    least_spare = margin if mappable > margin else 0
    if room_bytes - context_bytes >= least_spare:
        return False
    weights.mapped.keep_more(context_bytes + margin - room_bytes)
    return True


@contextmanager
def guarding_mapped_weights(network: Network) -> Iterator[None]:
    """Guard one batch through `network`. A draft head also reads weights of its target."""
    networks = [*network.per_device, network.target] if network.target else network.per_device
    with ExitStack() as guards:
        for each in networks:
            if each.weights.mapped.is_attached:
                guards.enter_context(each.weights.mapped.in_use())
        yield
