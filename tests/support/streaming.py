"""Counts what a streamed batch sends to a simulated card, inside a dry run."""

from collections import Counter
from unittest import mock

from syclama.context import Context
from syclama.model import open_model
from syclama.placement import Placement
from syclama.runtime.runner import DeviceRunner
from syclama.runtime.settings import ContextSettings
from tests.support.traffic import counting_traffic


def streamed_prompt(path, n_tokens):
    """Evaluate one batch with all experts in host memory, and then one more token. Return what each of them did."""
    model = open_model(path, Placement(cpu_moe_layers=99))
    plan = model.plan_memory(ContextSettings.parse(n_ctx=n_tokens + 1, attn="tiled"))
    context = Context(model.new_executor(plan), tuple)
    card = model.device
    host_weights = plan.host.network.weights
    names = {
        buffer: host_weights.name_of(projection.matrix)
        for projection in host_weights.projections
        for buffer in projection.matrix.buffers
    }
    copy = card.copy_queue.commands.copy
    outcomes = []
    for tokens in ([1] * n_tokens, [1]):
        sent = Counter()
        is_pinned = []

        def counted_copy(target, source, nbytes, after, sent=sent, is_pinned=is_pinned):
            sent[names[source.buffer]] += nbytes
            is_pinned.append(type(source.buffer.allocation.allocation).__name__ == "MemoryUSMHost")
            return copy(target, source, nbytes, after)

        with (
            mock.patch.object(card.copy_queue.commands, "copy", counted_copy),
            mock.patch.object(DeviceRunner, "start_job", autospec=True) as cpu_jobs,
            counting_traffic(card) as counts,
        ):
            context.eval(tokens)
        outcomes.append({"sent": sent, "pinned": all(is_pinned), "cpu jobs": cpu_jobs.call_count, **counts})
    return outcomes, card.allocated_bytes, plan.weights_bytes + plan.kv_bytes + plan.workspace_bytes
