"""The default of `-ub` on a GPU, and on a CPU that prefills in int8, which is the largest batch that memory allows.

A large batch shares each weight among more tokens. That matters most in a MoE model, where an expert gets only a small
part of the batch, and in int8, where each batch requantizes all weights. A batch costs workspace, and cache too: a
sliding window and the FP16 copies of a quantized cache's last positions must each hold a whole batch.
"""

from dataclasses import replace

from graphs.int8 import Int8Prefill
from sycl_backend import DeviceFacts
from syclama.layers.network import Network
from syclama.notices import note
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.room import Room, draft_plan, fits, fits_with_others
from syclama.runtime.settings import ContextSettings

_SMALLEST_BATCH = 64
# With this many tokens, requantizing takes a CPU about a twentieth of a matmul's time, so more would gain little.
_LARGEST_CPU_BATCH = 2048


def larger_batches(network: Network, facts: DeviceFacts, settings: ContextSettings) -> list[int]:
    """List the batch sizes that may replace the one in `settings` on a GPU, the largest first."""
    # Without XMX a larger batch is no faster, and its launches would come near the driver's time limit.
    if facts.hardware.kind != "gpu" or not facts.hardware.xmx:
        return []
    return _sizes_up_to(settings.n_ctx, network, settings)


def _larger_cpu_batches(memory_plan: MemoryPlan) -> list[int]:
    """List the same for a CPU. Only its int8 matmul gains from them, and no context is shortened for them."""
    if all(case.int8 == Int8Prefill.OFF for case in memory_plan.matmuls):
        return []
    settings = memory_plan.settings
    return _sizes_up_to(min(settings.n_ctx, _LARGEST_CPU_BATCH), memory_plan.network, settings)


def _sizes_up_to(most: int, network: Network, settings: ContextSettings) -> list[int]:
    # All ranks take rank 0's sizes, and rank 0 does not know how much memory the others have.
    if network.weights.shard.size > 1:
        return []
    sizes = []
    size = min(settings.n_ubatch_limit or 0, most)
    while size > settings.n_ubatch:
        sizes.append(size)
        size = 1 << (size - 1).bit_length() - 1  # This is the next lower power of two.
    return sizes


def with_largest_batch(memory_plan: MemoryPlan, room: Room) -> MemoryPlan:
    """Return the plan with the largest batch that leaves a margin of memory, or else the plan as it is."""
    network = memory_plan.network
    facts = memory_plan.facts
    settings = memory_plan.settings
    sizes = larger_batches(network, facts, settings)
    if facts.hardware.kind == "cpu":
        sizes = _larger_cpu_batches(memory_plan)
        # A CPU is slow enough that answers which stream beside a prompt must not wait for more of its tokens.
        settings = replace(settings, max_shared_prefill=settings.n_shared_prefill)
    for n_ubatch in sizes:
        settings = replace(settings, n_ubatch=n_ubatch)
        larger = MemoryPlan(network, facts, settings)
        if fits_with_others(larger, draft_plan(larger), room, with_margin=True):
            return larger
    return memory_plan


def with_batch_that_fits(memory_plan: MemoryPlan, room: Room) -> MemoryPlan:
    """Return the plan with a smaller batch, if the context would not fit on a GPU in any other way."""
    network = memory_plan.network
    facts = memory_plan.facts
    settings = memory_plan.settings
    if settings.n_ubatch_limit is None or facts.hardware.kind != "gpu" or fits(memory_plan, room):
        return memory_plan
    least = settings.without_optional_parts()
    while not fits(MemoryPlan(network, facts, least), room):
        least = replace(least, n_ubatch=least.n_ubatch // 2)
        # Each slot needs a row in every batch.
        if least.n_ubatch < max(_SMALLEST_BATCH, settings.n_slots):
            return memory_plan
    if least.n_ubatch == settings.n_ubatch:
        return memory_plan
    note(f"batches have {least.n_ubatch} tokens, since larger ones would not fit in memory")
    return MemoryPlan(network, facts, replace(settings, n_ubatch=least.n_ubatch, n_ubatch_limit=None))
