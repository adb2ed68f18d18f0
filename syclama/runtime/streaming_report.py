"""What `syclama plan` and `--explain` say about streaming."""

from typing import Any

from sycl_backend import footprint, format_bytes
from syclama.runtime.memory_plan import MemoryPlan


def streaming_figures(memory_plan: MemoryPlan) -> dict[str, Any] | None:
    """Return the crossing and its reason, and the bytes of all cards. Return None if the cards stream nothing."""
    crossing = memory_plan.crossing()
    if crossing is None:
        return None
    cards = [plan.graph_builder.streaming for plan in memory_plan.per_device if plan.graph_builder.streaming]
    return {
        "min_batch": crossing.n_tokens,
        "reason": crossing.reason,
        "bytes_per_batch": sum(card.link_bytes for card in cards),
        "buffer_bytes": sum(footprint(card.buffers) for card in cards),
    }


def describe_streaming(memory_plan: MemoryPlan) -> list[str]:
    """Return a line that says where large batches multiply the weights in host memory, if the CPU could do that."""
    if not memory_plan.host_multiplies:
        return []
    figures = streaming_figures(memory_plan)
    if figures is None:
        return ["streaming: off, so the CPU multiplies the weights in host memory"]
    min_batch = figures["min_batch"]
    reason = figures["reason"]
    if min_batch is None:
        return [f"streaming: off, since {reason}"]
    if min_batch > memory_plan.settings.n_ubatch:
        return [f"streaming: none, since the CPU is faster below {min_batch:,} tokens ({reason}); raise -ub"]
    return [
        f"streaming: from {min_batch:,} tokens on ({reason}), a batch sends {format_bytes(figures['bytes_per_batch'])} "
        f"of weights to the card, through {format_bytes(figures['buffer_bytes'])} of its workspace"
    ]
