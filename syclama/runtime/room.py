"""Says whether a memory plan fits in what its devices have left, once the weights are loaded."""

from collections.abc import Callable

from syclama.runtime.memory_plan import MemoryPlan

# Given one device's plan, it returns the bytes that the device has for a cache and workspace.
Room = Callable[[MemoryPlan], int]
# A size that syclama chose itself leaves the larger of these for the runtime, the driver and other programs.
_MARGIN_BYTES = 512 << 20
_MARGIN_FRACTION = 0.05


def fits(memory_plan: MemoryPlan, room: Room) -> bool:
    """Whether this one context can be allocated."""
    return all(plan.kv_bytes + plan.workspace_bytes <= room(plan) for plan in memory_plan.per_device)


def fits_with_others(memory_plan: MemoryPlan, draft: MemoryPlan | None, room: Room, with_margin: bool) -> bool:
    """Whether the context fits beside its draft model's, and beside the other ranks that share its memory."""
    return spare_bytes(memory_plan, draft, room, with_margin) >= 0


def spare_bytes(memory_plan: MemoryPlan, draft: MemoryPlan | None, room: Room, with_margin: bool) -> int:
    """Return what `fits_with_others` leaves on the fullest device. It is negative if the context does not fit."""
    spare = []
    for plan in memory_plan.per_device:
        free = room(plan)
        needed = plan.kv_bytes + plan.workspace_bytes
        if not plan.facts.hardware.discrete:
            needed += (plan.shard.size - 1) * (needed + plan.unloaded_bytes)
        if draft and plan is memory_plan:
            needed += draft.unloaded_bytes + draft.kv_bytes + draft.workspace_bytes
        if with_margin:
            needed += max(_MARGIN_BYTES, int(_MARGIN_FRACTION * free))
        spare.append(free - needed)
    return min(spare)
