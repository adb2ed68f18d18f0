"""Tells the user what fitting chose, as the flags that repeat it, or why nothing fits."""

import shlex

from dequant import F16, cache_format
from sycl_backend import DeviceFacts, Error, format_bytes
from syclama.placement import Placement
from syclama.runtime.fit import cache_bytes_in, image_encoder_advice
from syclama.runtime.lengths import what_would_fit
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.room import Room, draft_plan, spare_by_device

# These are the K and V types that docs/accuracy.md recommends, the most accurate first.
_SMALLER_CACHES = (("q8_0", "q8_0"), ("kv4", "kv3"))
_LEAST_GAIN_BYTES = 128 << 20  # Less than this would hardly ever bring a layer's weights back.


def flags_of(placement: Placement, memory_plan: MemoryPlan, has_dropped_head: bool = False) -> str:
    """Return the flags that give this plan whatever memory is free, when they are added to the user's own."""
    settings = memory_plan.settings
    words = []
    if not memory_plan.network.is_encoder:  # An encoder's sizes follow from its flags alone.
        words += ["-c", str(settings.n_ctx), "-ub", str(settings.n_ubatch)]
    if (settings.type_k, settings.type_v) != (F16, F16):
        words += ["-ctk", settings.type_k.name, "-ctv", settings.type_v.name]
    if settings.is_quantized:
        words += ["--kv-exact", str(settings.kv_exact)]
    if has_dropped_head:
        words += ["--spec-type", "none"]
    words += placement.flags(len(memory_plan.network.states))
    if memory_plan.shard.offload.expert_layers:
        words += ["--moe-cache-mib", str(settings.moe_cache_mib or 0)]
    return shlex.join(words)


def summary(placement: Placement, memory_plan: MemoryPlan, whole: MemoryPlan, missing_bytes: int, is_cut: bool) -> str:
    """Return the one line for a model of which some has left the card.

    `whole` is its plan on the card alone, which was `missing_bytes` too large. A context `is_cut` if its length was
    left to syclama, and it is shorter than it might be.
    """
    host = memory_plan.host
    offloaded_bytes = host.weights_bytes + host.network.weights.mapped.nbytes + host.kv_bytes if host else 0
    flags = flags_of(placement, memory_plan, has_dropped_head=bool(whole.head and not memory_plan.head))
    name = f"{placement.n_cards} cards" if placement.n_cards > 1 else memory_plan.facts.hardware.name
    clauses = [f"to fit {name}, {format_bytes(offloaded_bytes)} stay in host memory: {flags}"]
    if gain := _gain_of_smaller_cache(whole, missing_bytes):
        clauses.append(gain)
    if gain := image_encoder_advice(memory_plan):
        clauses.append(gain)
    if is_cut:
        clauses.append("for a longer context, which moves more off the card, give -c N")
    return "; ".join(clauses)


def added_cards(placement: Placement, best: DeviceFacts) -> str:
    """Return the one line for a model that takes more cards than the `best`."""
    flags = f"-dev {','.join(map(str, placement.devices))} -ts {','.join(map(str, placement.tensor_split))}"
    return f"{best.hardware.name} alone is too small, so {placement.n_cards} cards divide the layers: {flags}"


def _gain_of_smaller_cache(whole: MemoryPlan, missing_bytes: int) -> str | None:
    """Name the most accurate cache that would gain enough to matter."""
    kv_bytes = sum(plan.kv_bytes for plan in whole.per_device)
    for name_k, name_v in _SMALLER_CACHES:
        try:
            saved_bytes = kv_bytes - cache_bytes_in(whole, cache_format(name_k), cache_format(name_v))
        except Error:  # This model's heads do not suit the type.
            continue
        flags = f"-ctk {name_k} -ctv {name_v}"
        if saved_bytes >= missing_bytes:
            return f"{flags} would keep the whole model on the card"
        if saved_bytes >= _LEAST_GAIN_BYTES:
            return f"{flags} would free {format_bytes(saved_bytes)} of the card for weights"
    return None


def shortage_of(memory_plan: MemoryPlan, room: Room, advice: str = "") -> str | None:
    """Say which device is too small and what would fit on it, or return None if all fits. `advice` is for a card."""
    spare = spare_by_device(memory_plan, draft_plan(memory_plan), room, with_margin=False)
    for plan, nbytes in reversed(list(zip(memory_plan.per_device, spare, strict=True))):
        if nbytes >= 0:
            continue
        free_bytes = room(plan) + plan.unloaded_bytes
        purpose = "the model" if len(spare) == 1 else "its part of the model"
        needs = f"{purpose} with a context of {plan.settings.n_ctx} tokens needs {format_bytes(free_bytes - nbytes)}"
        remedies = [what_would_fit(plan, plan.kv_bytes + plan.workspace_bytes + nbytes)]
        if plan.expert_cache_bytes:
            remedies.append(f"or lower --moe-cache-mib, which takes {format_bytes(plan.expert_cache_bytes)}")
        if gain := image_encoder_advice(plan):
            remedies.append(gain)
        if advice and not plan.shard.is_host:
            remedies.append(advice)
        return f"{needs}, and {plan.facts.hardware.name} has {format_bytes(free_bytes)} free; {'; '.join(remedies)}"
    return None


def missed_target(memory_plan: MemoryPlan, free_bytes: int) -> str:
    """Say that no placement leaves the margin that the user asked for, where this plan leaves `free_bytes`."""
    target = ",".join(map(str, memory_plan.settings.fit_target))
    name = memory_plan.facts.hardware.name
    return (
        f"no placement leaves the {target} MiB of --fit-target free on {name}; "
        f"use --fit-target {free_bytes >> 20} or less, or a shorter context"
    )


def too_many_contexts(memory_plan: MemoryPlan, n_contexts: int, missing_bytes: int) -> str:
    """Say that the contexts of a comparison do not fit at once, though one would."""
    return (
        f"{n_contexts} contexts of {memory_plan.settings.n_ctx} tokens need {format_bytes(missing_bytes)} more than "
        f"{memory_plan.facts.hardware.name} has free; compare fewer settings at a time, or use a shorter context"
    )
