"""Leaves the weights that do not fit in host memory mapped from their file, and guards the batches that read them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from sycl_backend import Device, DeviceFacts
from syclama.layers.network import Network
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.room import Room, default_margin
from syclama.runtime.settings import ContextSettings
from syclama.weights import Weights

# Weights that load before any context is planned leave this much for one, or this share of their own size if less.
_CONTEXT_BYTES = 1 << 30
_CONTEXT_FRACTION = 0.125


def with_weights_that_fit(memory_plan: MemoryPlan, room: Room) -> MemoryPlan:
    """Map the weights that do not fit beside the context, and return the plan that follows from it."""
    has_changed = False
    for plan in memory_plan.per_device:
        weights = plan.network.weights
        # The other ranks make no plan of their own before they load.
        if plan.shard.size == 1 and weights.mapped.more_bytes:
            has_changed |= _map_what_does_not_fit(weights, room(plan), _bytes_to_make_room_for(plan))
    return MemoryPlan(memory_plan.network, memory_plan.facts, memory_plan.settings) if has_changed else memory_plan


def _bytes_to_make_room_for(memory_plan: MemoryPlan) -> int:
    """A draft head that nobody asked for is not worth reading weights from the disk, so its bytes are taken off."""
    nbytes = memory_plan.kv_bytes + memory_plan.workspace_bytes
    if (head := memory_plan.head) and memory_plan.settings.may_drop_head:
        nbytes -= head.unloaded_bytes + head.kv_bytes + head.workspace_bytes
    return nbytes


def leave_room_for_fit_ctx(network: Network, facts: DeviceFacts, settings: ContextSettings, room: Room) -> None:
    """Map weights before a context is sized to fit. None is mapped for more than `--fit-ctx` tokens."""
    if any(stage.weights.mapped.more_bytes for stage in network.per_device):
        shortest = settings.with_n_ctx(min(settings.n_ctx, settings.fit_ctx, network.n_ctx_train))
        with_weights_that_fit(MemoryPlan(network, facts, shortest), room)


def leave_room_for_contexts(weights: Weights, device: Device) -> None:
    """Map what does not fit, of weights that are loaded before any context is planned."""
    if weights.shard.size == 1 and weights.mapped.more_bytes:
        context_bytes = min(_CONTEXT_BYTES, int(_CONTEXT_FRACTION * weights.nbytes))
        _map_what_does_not_fit(weights, device.free_bytes() - weights.nbytes, context_bytes)


def _map_what_does_not_fit(weights: Weights, room_bytes: int, context_bytes: int) -> bool:
    """`room_bytes` are left beside the resident weights, and may be negative. Return whether any more were mapped."""
    mappable = weights.mapped.more_bytes
    if context_bytes > room_bytes + mappable:
        context_bytes = 0  # Mapping cannot save this context. The error then names one that fits.
    # The margin serves the compiler, other programs, and the pages of the mapped weights themselves.
    margin = default_margin(room_bytes + weights.nbytes)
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
