"""Says whether a memory plan fits in what its devices have left, once the weights are loaded."""

from collections.abc import Callable

from syclama.runtime.memory_plan import MemoryPlan

# Given one device's plan, it returns the bytes that the device has for a cache and workspace.
Room = Callable[[MemoryPlan], int]
# Without --fit-target, a size that syclama chose leaves the larger of these for the driver and other programs.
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
    return min(spare_by_device(memory_plan, draft, room, with_margin))


def spare_by_device(memory_plan: MemoryPlan, draft: MemoryPlan | None, room: Room, with_margin: bool) -> list[int]:
    """Return the same for each of the plan's devices."""
    spare = []
    for plan, margin in zip(memory_plan.per_device, margins(memory_plan, room), strict=True):
        needed = plan.kv_bytes + plan.workspace_bytes
        if not plan.facts.hardware.discrete:
            needed += (plan.shard.size - 1) * (needed + plan.unloaded_bytes)
        if draft and plan is memory_plan:
            needed += draft.unloaded_bytes + draft.kv_bytes + draft.workspace_bytes
        if with_margin:
            needed += margin
        spare.append(room(plan) - needed)
    return spare


def margins(memory_plan: MemoryPlan, room: Room) -> list[int]:
    """Return the bytes that each of the plan's devices keeps free.

    `--fit-target` sets them for the cards in order, and its last value serves for any further cards.
    """
    targets = list(memory_plan.settings.fit_target)
    sizes = []
    for plan in memory_plan.per_device:
        if plan.shard.is_host or not targets:
            sizes.append(default_margin(room(plan)))
        else:
            sizes.append(targets[0] << 20)
            targets = targets[1:] or targets
    return sizes


def default_margin(free_bytes: int) -> int:
    return max(_MARGIN_BYTES, int(_MARGIN_FRACTION * free_bytes))


def draft_plan(memory_plan: MemoryPlan) -> MemoryPlan | None:
    """Plan the context of the draft model, if there is one. It runs on the device that has the output layer."""
    settings = memory_plan.settings
    return MemoryPlan(settings.draft, memory_plan.facts, settings.for_draft()) if settings.draft else None
