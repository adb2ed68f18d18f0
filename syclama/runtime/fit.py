"""Fits a context to a device: it sizes the defaults to its memory, and has the kernels tuned.

A `MemoryPlan` lists a context's buffers without allocating them. It is made from a device's "facts", which are its
hardware and what tuning has found. A `Room` is a function that returns the bytes that a plan's device has left for the
cache and the workspace.
"""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace

from dequant import F16, Format
from graphs.recurrent import DeltaShape
from graphs.tuning import (
    Benchmark,
    DeltaBenchmark,
    ExpertsBenchmark,
    MatmulBenchmark,
    Progress,
    SelectionBenchmark,
    attention_benchmarks,
    tuner_of,
)
from sycl_backend import Device, DeviceFacts, Error, footprint, format_bytes
from syclama.layers.network import AttentionState, Network
from syclama.notices import note
from syclama.runtime.batch import BatchShape
from syclama.runtime.batch_size import with_batch_that_fits, with_largest_batch
from syclama.runtime.expert_cache import sizing
from syclama.runtime.int8_report import note_what_on_leaves_out
from syclama.runtime.lengths import sized_to_fit, what_would_fit
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.residency import leave_room_for_fit_ctx, with_weights_that_fit
from syclama.runtime.room import Room, fits
from syclama.runtime.settings import ContextSettings
from syclama.runtime.stages import device_of
from syclama.runtime.states import states_for
from syclama.runtime.states.indexed import block_key_layout
from syclama.runtime.streaming.crossing import streaming_benchmarks


def plan_memory(
    device: Device,
    network: Network,
    settings: ContextSettings,
    progress: Progress | None = None,
    room: Room | None = None,
    make_room: Callable[[MemoryPlan], None] = lambda memory_plan: None,
) -> MemoryPlan:
    """Return a plan that uses the kernels which the tuner finds right and fastest on `device` and earlier cards.

    If `room` counts memory that is still in use, `make_room` frees it, before the tuner needs any.
    """
    tuner = tuner_of(device)
    memory_plan = affordable_plan(network, tuner.facts(), settings, room or room_on(device))
    make_room(memory_plan)
    note_what_on_leaves_out(memory_plan)
    plans = [*memory_plan.earlier_cards, memory_plan]
    tuned = [_tuned_facts(device_of(plan.network, device), plan, progress) for plan in plans]
    if tuned == [plan.facts for plan in plans]:
        return memory_plan
    return MemoryPlan(network, tuned[-1], memory_plan.settings)


def _tuned_facts(device: Device, memory_plan: MemoryPlan, progress: Progress | None) -> DeviceFacts:
    tuner = tuner_of(device)
    if not tuner.is_active:
        return memory_plan.facts
    return tuner.tune(benchmarks_of(memory_plan), progress).applied_to(device.facts)


def affordable_plan(network: Network, facts: DeviceFacts, settings: ContextSettings, room: Room) -> MemoryPlan:
    """Return a plan whose defaults suit the free memory. What the user asked for is never changed."""
    if settings.n_ctx_limit == "training length":
        settings = settings.with_n_ctx(min(settings.n_ctx, network.n_ctx_train))
    elif settings.n_ctx_limit == "memory":
        leave_room_for_fit_ctx(network, facts, settings, room)
        settings = sized_to_fit(network, facts, settings, room)
    return with_affordable_defaults(MemoryPlan(network, facts, settings), room)


def with_affordable_defaults(memory_plan: MemoryPlan, room: Room) -> MemoryPlan:
    """Do the same for a plan whose context has its final length."""
    network = memory_plan.network
    facts = memory_plan.facts
    memory_plan = with_weights_that_fit(memory_plan, room)
    memory_plan = _with_affordable_image_encoder(memory_plan, room)
    memory_plan = with_batch_that_fits(memory_plan, room)
    settings = memory_plan.settings
    if settings.head and settings.may_drop_head and not fits(memory_plan, room):
        memory_plan = MemoryPlan(network, facts, replace(settings, head=None, n_draft=0))
        note("the model's draft head is off, since it would not fit in memory")
    if settings.may_drop_kv_exact and settings.is_quantized:
        memory_plan = _with_affordable_exact_ends(memory_plan, facts, room)
    _note_unused_expert_cache(memory_plan)
    return with_largest_batch(memory_plan, room)


def _with_affordable_image_encoder(memory_plan: MemoryPlan, room: Room) -> MemoryPlan:
    """An encoder that only came with the model's repository gives way, where the user's own sizes leave it no room."""
    image_plan = memory_plan.own_image_plan
    if not image_plan or not memory_plan.settings.may_drop_image_plan or fits(memory_plan, room):
        return memory_plan
    remedy = "--no-mmproj-offload runs it on the CPU" if memory_plan.facts.hardware.discrete else "lower -c"
    note(f"the model takes text only: its image encoder's {format_bytes(image_plan.nbytes)} do not fit; {remedy}")
    settings = replace(memory_plan.settings, image_plan=None, min_n_ubatch=0)
    return MemoryPlan(memory_plan.network, memory_plan.facts, settings)


def _note_unused_expert_cache(memory_plan: MemoryPlan) -> None:
    mib = memory_plan.settings.moe_cache_mib
    plans = memory_plan.per_device
    if not mib or any(plan.expert_cache.n_slots for plan in plans):
        return
    if not any(sizing.cached_layers(plan.network) for plan in plans):
        reason = "no layer runs on the card with its routed experts alone in host memory"
    elif sizing.VARIANT in memory_plan.facts.tuning.rejected:
        reason = "the cache has failed its check on this card; 'syclama tune' tries again"
    else:
        reason = "it is too small for this model's experts"
    note(f"--moe-cache-mib {mib} is ignored: {reason}")


def with_default_expert_cache(memory_plan: MemoryPlan, spare_bytes: int) -> MemoryPlan:
    """Give `spare_bytes` of the card to a cache of experts, unless the user has sized it or it would not pay."""
    network = memory_plan.network
    facts = memory_plan.facts
    mib = sizing.default_mib(network, spare_bytes)
    if memory_plan.settings.moe_cache_mib is not None or not mib or sizing.VARIANT in facts.tuning.rejected:
        return memory_plan
    cached = MemoryPlan(network, facts, replace(memory_plan.settings, moe_cache_mib=mib))
    # Running experts on the card may take some more scratch memory, which the cache then gives up.
    growth = _card_workspace_bytes(cached) - _card_workspace_bytes(memory_plan)
    if growth <= spare_bytes:
        return cached
    scratch_bytes = growth - sum(plan.expert_cache_bytes for plan in cached.per_device)
    mib = sizing.default_mib(network, spare_bytes - scratch_bytes)
    return MemoryPlan(network, facts, replace(memory_plan.settings, moe_cache_mib=mib)) if mib else memory_plan


def _card_workspace_bytes(memory_plan: MemoryPlan) -> int:
    return sum(plan.workspace_bytes for plan in (*memory_plan.earlier_cards, memory_plan))


def _with_affordable_exact_ends(memory_plan: MemoryPlan, facts: DeviceFacts, room: Room) -> MemoryPlan:
    """Exact ends are a quantized cache's first and last positions, kept in FP16.

    They are dropped if they do not fit, or if they make a short cache larger than an f16 one would be.
    """
    settings = memory_plan.settings
    do_pay = exact_ends_pay(memory_plan)
    if do_pay and fits(memory_plan, room):
        return memory_plan
    without = MemoryPlan(memory_plan.network, facts, settings.with_kv_exact(0))
    if not fits(without, room):
        return without  # Loading it fails with advice, so a notice would add nothing.
    start = f"exact ends are off, since with them a cache of {settings.n_ctx} tokens would"
    if do_pay:
        note(f"{start} not fit in memory")
    else:
        remedy = f"use an f16 cache, or ask for them with --kv-exact {settings.kv_exact}"
        note(f"{start} take more than an f16 cache's {format_bytes(cache_bytes_in(memory_plan, F16, F16))}; {remedy}")
    return without


def exact_ends_pay(memory_plan: MemoryPlan) -> bool:
    """Whether the cache, with its exact ends, is no larger than an f16 one."""
    return sum(plan.kv_bytes for plan in memory_plan.per_device) <= cache_bytes_in(memory_plan, F16, F16)


def cache_bytes_in(memory_plan: MemoryPlan, type_k: Format, type_v: Format) -> int:
    """Return the size that this plan's cache would have with other types, on all its devices."""
    size = 0
    for plan in memory_plan.per_device:
        states = states_for(plan.network, plan.facts, replace(plan.settings, type_k=type_k, type_v=type_v))
        size += footprint([buffer for state in states for buffer in state.buffers])
    if memory_plan.head and not memory_plan.head.network.uses_target_cache:
        size += cache_bytes_in(memory_plan.head, type_k, type_v)
    return size


def room_on(device: Device | None, free_bytes: Callable[[Device], int] = lambda device: device.free_bytes()) -> Room:
    """Return the room of a model whose last stage runs on `device`. All the memory of an absent card counts as free."""

    def room(memory_plan: MemoryPlan) -> int:
        stage_device = device_of(memory_plan.network, device)
        free = free_bytes(stage_device) if stage_device else memory_plan.facts.hardware.memory_bytes
        return free - memory_plan.unloaded_bytes

    return room


def benchmarks_of(memory_plan: MemoryPlan) -> list[Benchmark]:
    """Return every operation of a context for which the tuner chooses a kernel."""
    settings = memory_plan.settings
    matmuls = [MatmulBenchmark(case, settings.n_ubatch) for case in memory_plan.matmuls]
    benchmarks = streaming_benchmarks(memory_plan.network) if memory_plan.streaming_buffers else []
    benchmarks += [each for each in matmuls if not each.case.from_tokens]
    benchmarks += [ExpertsBenchmark(case) for case in memory_plan.fused_experts]
    benchmarks += [DeltaBenchmark(state) for state in memory_plan.network.states if isinstance(state, DeltaShape)]
    for state in memory_plan.network.states:
        if isinstance(state, AttentionState) and state.indexer:
            benchmarks.append(SelectionBenchmark(block_key_layout(state.indexer, settings), state.indexer.n_heads))
    for n_tokens in (1, settings.n_ubatch):  # These are the sizes of decode and of prefill.
        batch = BatchShape.of((n_tokens, settings.n_ctx, n_tokens))
        for spec in memory_plan.attention.specs_up_to(batch):
            benchmarks += attention_benchmarks(spec, memory_plan.facts, settings.policy, smaller_too=True)
    # Tuning may run out of time. These are many, and they only refine the batch size from which int8 runs.
    benchmarks += [each for each in matmuls if each.case.from_tokens]
    if memory_plan.head:
        benchmarks += benchmarks_of(memory_plan.head)
    if memory_plan.own_image_plan:
        benchmarks += memory_plan.own_image_plan.benchmarks
    return list(dict.fromkeys(benchmarks))


def kernel_choices(device: Device, memory_plan: MemoryPlan) -> Iterator[str]:
    """Yield a line for each operation that had several candidate kernels: which one runs, and why."""
    return tuner_of(device).tuning_results().explain(benchmarks_of(memory_plan), memory_plan.facts)


def require_room(
    device: Device, memory_plan: MemoryPlan, weights_bytes: int = 0, advice: str = "", free: int | None = None
) -> None:
    """Raise an error that says what would fit, unless the plan does, beside `weights_bytes` that are still to load."""
    needed = weights_bytes + memory_plan.kv_bytes + memory_plan.workspace_bytes
    if free is None:
        free = device.free_bytes()
    if needed <= free:
        return
    purpose = f"a context of {memory_plan.settings.n_ctx} tokens"
    if weights_bytes:
        purpose = f"the model with {purpose}"
    remedy = what_would_fit(memory_plan, free - weights_bytes)
    if memory_plan.expert_cache_bytes:
        remedy = f"{remedy}; or lower --moe-cache-mib, which takes {format_bytes(memory_plan.expert_cache_bytes)}"
    if gain := image_encoder_advice(memory_plan):
        remedy = f"{remedy}; {gain}"
    raise device.out_of_memory(needed, free, purpose, f"{remedy}; {advice}" if advice else remedy)


def image_encoder_advice(memory_plan: MemoryPlan) -> str | None:
    """Say how to get back the memory of an image encoder on the plan's device, if there is one."""
    image_plan = memory_plan.own_image_plan
    if not image_plan:
        return None
    flags = "--no-mmproj-offload or --no-mmproj" if memory_plan.facts.hardware.discrete else "--no-mmproj"
    return f"{flags} would free the image encoder's {format_bytes(image_plan.nbytes)}"


def check_fits(n_in_use: int, n_new: int, n_ctx: int) -> None:
    """Refuse `n_new` tokens that a context has no room for."""
    if n_in_use + n_new > n_ctx:
        in_use = f", of which {n_in_use} are in use" if n_in_use else ""
        raise Error(f"the prompt has {n_new} tokens, and the context holds {n_ctx}{in_use}; raise -c (n_ctx in Python)")


def warn_if_untrained(memory_plan: MemoryPlan, stacklevel: int) -> None:
    """Warn of a context past the training length. No default is that long, so the user asked for it."""
    n_ctx = memory_plan.settings.n_ctx
    network = memory_plan.network
    if network.generates and n_ctx > network.n_ctx_train:
        warnings.warn(
            f"the context of {n_ctx} tokens is longer than the {network.n_ctx_train} that the model was trained for",
            stacklevel=stacklevel,
        )
