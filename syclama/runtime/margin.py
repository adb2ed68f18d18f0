"""The memory that each device keeps free, and what a plan leaves beside that."""

from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.room import Room

_MARGIN_BYTES = 512 << 20
_MARGIN_FRACTION = 0.05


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
