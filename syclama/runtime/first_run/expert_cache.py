"""Checks a card's cache of experts. A batch runs while the cache fills, and must always give what the CPU alone does.

That covers the routing on the card, the copies, their change of layout, and the matmuls on the cached experts.
"""

from dataclasses import replace

import numpy as np

from graphs.rows import Rows
from graphs.rowwise import LazyRows
from graphs.tuning.errors import worst_row_nmse
from sycl_backend import CommandGraph, Device, DeviceFacts, ExecutableGraph
from syclama.runtime.expert_cache.cache import ExpertCache
from syclama.runtime.expert_cache.job import MissesJob
from syclama.runtime.expert_cache.pool import ExpertPool
from syclama.runtime.expert_cache.sizing import VARIANT
from syclama.runtime.first_run.comparison import Comparison, Mismatch
from syclama.runtime.first_run.operations import launched_by
from syclama.runtime.first_run.reference import read_rows
from syclama.runtime.forward import GraphSizes
from syclama.runtime.graph_builder import GraphBuilder
from syclama.runtime.host_jobs import ExpertsJob, HostJob
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.stages import device_of
from syclama.runtime.transfers import Transfers

_N_TOKENS = 2
# The CPU rounds activations to bytes, twice, and the card does not. One wrong expert of ten is off by far more.
_MAX_NMSE = 5e-3


class _Host:
    """Runs jobs on the host's weights, without the caches and the workspace of a context."""

    def __init__(self, device: Device, builder: GraphBuilder) -> None:
        self.device = device
        self._builder = builder

    def start_job(self, job: HostJob, n_rows: int) -> None:
        graph = self._builder.host_job(self.device.facts, job, GraphSizes(n_rows, 0), {})
        ExecutableGraph(self.device, graph).run()

    def run_job(self, job: HostJob, n_rows: int) -> None:
        self.start_job(job, n_rows)
        self.device.wait()


def check_expert_cache(
    card: Device, memory_plan: MemoryPlan, facts: DeviceFacts, comparison: Comparison, random: np.random.Generator
) -> None:
    """Try one layer of each layout, in a small cache. Raise `Mismatch` if the results are wrong."""
    network = memory_plan.network
    settings = replace(memory_plan.settings, head=None, image_plan=None)
    pools = memory_plan.expert_cache.one_layer_of_each_pool
    if not pools or VARIANT in facts.tuning.rejected:
        return
    transfers = Transfers()
    host_network = transfers.host_network = memory_plan.transfers.host_network
    host_builder = GraphBuilder(host_network, [], transfers, settings)
    host = transfers.host = _Host(device_of(host_network, card), host_builder)
    builder = GraphBuilder(network, [], transfers, settings)
    for pool, layer in pools.items():
        jobs = [ExpertsJob.of(network, layer), MissesJob.of(network, layer)]
        transfers.to_host = host.device.buffer(max(job.sent_bytes(_N_TOKENS) for job in jobs))
        transfers.from_host = host.device.buffer(jobs[0].result_bytes(_N_TOKENS))
        experts = network.experts[layer]
        x = _random_rows(card, experts.width, random)
        scores = _random_rows(card, experts.n_experts, random)

        builder.expert_cache = None
        expected = _Layer(card, builder, facts, layer, x, scores).run()
        n_choices = _N_TOKENS * experts.weights.router.n_used
        cache = ExpertCache(network, transfers, {layer: ExpertPool(facts, experts, min(n_choices, pool.n_slots))})
        builder.expert_cache = cache
        card.allocate(cache.buffers, "the first-run check")
        cache.attach(card)
        cached = _Layer(card, builder, facts, layer, x, scores)
        launched = tuple(launched_by(cached.graph.steps))
        for _ in range(n_choices + 1):  # Each run brings one more expert in.
            with np.errstate(all="ignore"):
                excess = float(np.nan_to_num(worst_row_nmse(cached.run(), expected) / _MAX_NMSE, nan=np.inf))
            card.copy_queue.wait()
            if excess > 1:
                raise Mismatch(VARIANT, VARIANT, launched, excess)
            comparison.note_pass(launched, excess)


def _random_rows(card: Device, width: int, random: np.random.Generator) -> Rows:
    rows = Rows.persistent(_N_TOKENS, width)
    card.allocate([rows.place.buffer])
    card.write(rows.place, random.standard_normal((_N_TOKENS, rows.stride), np.float32))
    return rows


class _Layer:
    """The routed experts of one layer, wherever `builder` runs them."""

    def __init__(
        self, card: Device, builder: GraphBuilder, facts: DeviceFacts, layer: int, x: Rows, scores: Rows
    ) -> None:
        self._card = card
        self._out = Rows.persistent(_N_TOKENS, x.width)
        card.allocate([self._out.place.buffer])
        step = builder.new_step(facts, GraphSizes(_N_TOKENS, _N_TOKENS), {})
        step.copy(step.moe(layer, LazyRows(x), scores, None, None), out=self._out)
        self.graph: CommandGraph = step.graph
        self._executable = ExecutableGraph(card, step.graph)

    def run(self) -> np.ndarray:
        self._executable.run()
        return read_rows(self._card, self._out)
