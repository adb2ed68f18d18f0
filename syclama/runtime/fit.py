"""Making a context's layout for a device, and saying what would fit when it does not."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from dequant import F16
from graphs.recurrent import DeltaShape
from graphs.tuning import Benchmark, DeltaBenchmark, MatmulBenchmark, Progress, attention_benchmarks, tuner_of
from sycl_backend import Device, DeviceFacts, Error, default_backend, footprint, format_bytes
from syclama.layers.network import Network
from syclama.notices import note
from syclama.options import Preferred, UpToTrained
from syclama.runtime.batch import BatchShape
from syclama.runtime.lengths import Room, sized_to_fit, what_would_fit
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.settings import ContextSettings
from syclama.runtime.states import states_for


def benchmarks_of(memory_plan: MemoryPlan) -> list[Benchmark]:
    """All that a context leaves to the tuner."""
    settings, benchmarks = memory_plan.settings, list[Benchmark]()
    for n_tokens in (1, settings.n_ubatch):
        for spec in memory_plan.attention.specs(BatchShape.of((n_tokens, settings.n_ctx, n_tokens))).values():
            benchmarks += attention_benchmarks(spec, memory_plan.facts, settings.policy, smaller_too=True)
    deltas = (DeltaBenchmark(state) for state in memory_plan.network.states if isinstance(state, DeltaShape))
    benchmarks += benchmarks_of(memory_plan.head) if memory_plan.head else []
    return list(dict.fromkeys([*map(MatmulBenchmark, memory_plan.matmuls), *deltas, *benchmarks]))


def _f16_bytes(memory_plan: MemoryPlan) -> int:
    states = states_for(memory_plan.network, memory_plan.facts, replace(memory_plan.settings, type_k=F16, type_v=F16))
    of_head = _f16_bytes(memory_plan.head) if memory_plan.head and not memory_plan.head.network.uses_target_cache else 0
    return footprint([buffer for state in states for buffer in state.buffers]) + of_head


def _fits(memory_plan: MemoryPlan, room: Room) -> bool:
    return all(own.kv_bytes + own.workspace_bytes <= room(own) for own in memory_plan.per_device)


def affordable_plan(network: Network, facts: DeviceFacts, settings: ContextSettings, room: Room) -> MemoryPlan:
    """Without what was not asked for and costs too much. `room` is for a device's cache and workspace."""
    if isinstance(settings.n_ctx, UpToTrained):
        settings = settings.with_n_ctx(min(settings.n_ctx, network.n_ctx_train))
    if isinstance(settings.n_ctx, Preferred):
        settings = sized_to_fit(network, facts, settings, room)
    memory_plan = MemoryPlan(network, facts, settings)
    if settings.head and isinstance(settings.n_draft, Preferred) and not _fits(memory_plan, room):
        memory_plan = MemoryPlan(network, facts, settings := replace(settings, head=None, n_draft=0))
        note("the model's draft head is off, since it would not fit in memory")
    if not isinstance(settings.kv_exact, Preferred) or not (settings.type_k.quantized or settings.type_v.quantized):
        return memory_plan
    exact, f16 = (sum(map(size, memory_plan.per_device)) for size in (lambda own: own.kv_bytes, _f16_bytes))
    if exact <= f16 and _fits(memory_plan, room):
        return memory_plan
    plain = MemoryPlan(network, facts, replace(settings, kv_exact=0))
    if _fits(plain, room):
        why = f"take more than an f16 cache's {format_bytes(f16)}" if exact > f16 else "not fit in memory"
        remedy = f"; use an f16 cache, or ask for them with --kv-exact {settings.kv_exact}" * (exact > f16)
        note(f"exact ends are off, since with them a cache of {settings.n_ctx} tokens would {why}{remedy}")
    return plain


def _room(device: Device, memory_plan: MemoryPlan) -> int:
    return (
        default_backend().host(memory_plan.facts) if memory_plan.shard.is_host else device
    ).free_bytes() - memory_plan.unloaded_bytes


def plan_memory(
    device: Device, network: Network, settings: ContextSettings, progress: Progress | None = None
) -> MemoryPlan:
    """A layout with the kernels that were found right and fastest on `device`."""
    tuner = tuner_of(device)
    memory_plan = affordable_plan(network, tuner.facts(), settings, partial(_room, device))
    facts = (
        tuner.tune(benchmarks_of(memory_plan), progress).applied_to(device.facts)
        if tuner.is_active
        else memory_plan.facts
    )
    return memory_plan if facts == memory_plan.facts else MemoryPlan(network, facts, memory_plan.settings)


def choices(device: Device, memory_plan: MemoryPlan) -> Iterator[str]:
    """A line for each job that had several candidates: which one runs, and why."""
    return tuner_of(device).tuning_results().explain(benchmarks_of(memory_plan), memory_plan.facts)


def require_room(device: Device, memory_plan: MemoryPlan, weights_bytes: int = 0) -> None:
    """`weights_bytes` are those that are still to be loaded."""
    needed, free = weights_bytes + memory_plan.kv_bytes + memory_plan.workspace_bytes, device.free_bytes()
    if needed > free:
        purpose = f"{'the model with ' * bool(weights_bytes)}a context of {memory_plan.settings.n_ctx} tokens"
        raise device.out_of_memory(needed, free, purpose, what_would_fit(memory_plan, free - weights_bytes))


def check_fits(n_held: int, n_new: int, n_ctx: int) -> None:
    if n_held + n_new > n_ctx:
        held = f", of which {n_held} are in use" if n_held else ""
        raise Error(f"the prompt has {n_new} tokens, and the context holds {n_ctx}{held}; raise -c (n_ctx in Python)")


def warn_if_untrained(memory_plan: MemoryPlan, stacklevel: int) -> None:
    """No default is that long, so this concerns only a size that was asked for."""
    if (n_ctx := memory_plan.settings.n_ctx) > (
        trained := memory_plan.network.n_ctx_train
    ) and memory_plan.network.generates:
        warnings.warn(
            f"the context of {n_ctx} tokens is longer than the {trained} that the model was trained for",
            stacklevel=stacklevel,
        )
