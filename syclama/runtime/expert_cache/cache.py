"""Runs a layer's offloaded experts for a small batch: those in the cache on the card, and the others on the CPU.

A *choice* is one expert of one token. The card routes, and sends its choices to the host with the experts' input. The
host looks them up, and gives each device tables that skip the other's choices. So the two never disagree on a choice.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np

from graphs.moe import Routes, SharedExpert, route
from graphs.rows import Rows
from graphs.rowwise import LazyRows, evaluate
from sycl_backend import Buffer, Device, DeviceFacts, HostStep, Scratch, format_bytes, round_up
from sycl_backend.memory import ALIGNMENT
from syclama.layers.network import Network
from syclama.layers.step import Step
from syclama.runtime.expert_cache.job import MAX_CACHED_TOKENS, MissesJob
from syclama.runtime.expert_cache.pool import ExpertPool, expert_bytes, layout_of
from syclama.runtime.expert_cache.sizing import VARIANT, cached_layers
from syclama.runtime.expert_cache.slots import MAX_COPIES, MISSING, ExpertSlots
from syclama.runtime.host_jobs import VALUE_BYTES, dense_rows
from syclama.runtime.transfers import Transfers

_MAX_BUFFERS_PER_POOL = 32  # Each is rounded up to the alignment.


def _bias_bytes(network: Network, layer: int) -> int:
    experts = network.experts[layer]
    return VALUE_BYTES * experts.n_experts if experts.weights.router.biases else 0


def _plan_pools(network: Network, facts: DeviceFacts, nbytes: int) -> dict[int, ExpertPool]:
    """Map each layer to its pool. All pools hold the same share of their layers' experts, in `nbytes` together."""
    groups = defaultdict[Hashable, list[int]](list)
    for layer in cached_layers(network):
        groups[layout_of(network.experts[layer])].append(layer)
    firsts = [network.experts[layers[0]] for layers in groups.values()]
    counts = [len(layers) * first.n_experts for layers, first in zip(groups.values(), firsts, strict=True)]
    total_bytes = sum(count * expert_bytes(first) for count, first in zip(counts, firsts, strict=True))
    nbytes -= sum(MAX_COPIES * expert_bytes(first) + _MAX_BUFFERS_PER_POOL * ALIGNMENT for first in firsts)
    nbytes -= sum(round_up(_bias_bytes(network, layer), ALIGNMENT) for layers in groups.values() for layer in layers)
    pools: dict[int, ExpertPool] = {}
    for layers, first, count in zip(groups.values(), firsts, counts, strict=True):
        n_slots = min(count * nbytes // total_bytes, count)
        if n_slots > 0:
            pools |= dict.fromkeys(layers, ExpertPool(facts, first, n_slots))
    return pools


class ExpertCache:
    """One card's cache. Making it only plans its memory, and the caller allocates its `buffers`.

    Attributes:
        totals: It counts the "hits" and "misses" among all choices, and the experts that were "copied" in.
    """

    def __init__(self, network: Network, transfers: Transfers, pool_of_layer: dict[int, ExpertPool]) -> None:
        self._network = network
        self._transfers = transfers
        self._pool_of = pool_of_layer
        self._pools = list(dict.fromkeys(pool_of_layer.values()))
        # A router's bias is held with its experts, and the card needs a copy to route by.
        self._biases = {
            layer: Buffer(_bias_bytes(network, layer)) for layer in pool_of_layer if _bias_bytes(network, layer)
        }
        self.buffers = [buffer for pool in self._pools for buffer in pool.buffers] + list(self._biases.values())
        self.n_slots = sum(pool.n_slots for pool in self._pools)
        self.totals = Counter(hits=0, misses=0, copied=0)

    @classmethod
    def within(cls, nbytes: int, network: Network, facts: DeviceFacts, transfers: Transfers) -> "ExpertCache":
        """Plan the largest cache that takes at most `nbytes`. It may have no slots."""
        is_on = nbytes and VARIANT not in facts.tuning.rejected
        return cls(network, transfers, _plan_pools(network, facts, nbytes) if is_on else {})

    def attach(self, card: Device) -> None:
        """Start empty, once the buffers are allocated and `Transfers.host` is set."""
        for pool in self._pools:
            pool.slots = ExpertSlots(pool.n_slots)
        for layer, buffer in self._biases.items():
            biases = self._transfers.host_network.experts[layer].weights.router.biases
            assert biases
            card.write(buffer, self._transfers.host.device.read(biases, buffer.nbytes, np.uint8))

    def __str__(self) -> str:
        n_experts = sum(self._network.experts[layer].n_experts for layer in self._pool_of)
        size = format_bytes(sum(buffer.nbytes for buffer in self.buffers))
        return f"{self.n_slots} of {n_experts} experts in {size}"

    @property
    def one_layer_of_each_pool(self) -> dict[ExpertPool, int]:
        return {pool: layer for layer, pool in self._pool_of.items()}

    def serves(self, layer: int, n_tokens: int) -> bool:
        return layer in self._pool_of and 0 < n_tokens <= MAX_CACHED_TOKENS

    def record(
        self, step: Step, layer: int, x: LazyRows, scores: Rows, out: Rows, add: bool, shared: SharedExpert | None
    ) -> None:
        """Add the steps that write or `add` to `out` what a layer's experts and its `shared` one make of `x`."""
        graph = step.graph
        pool = self._pool_of[layer]
        weights = self._network.experts[layer].weights
        n_tokens = int(scores.count)
        job = MissesJob.of(self._network, layer)
        # Sorting by slot would cost more launches than so few tokens gain from it.
        unsorted = partial(Routes, graph.facts, n_tokens, job.n_experts, job.n_used, may_sort=False)
        hits = unsorted(n_slots=pool.n_slots)

        # The input and the choices lie side by side, so that one copy sends both.
        input_bytes = job.input_bytes(n_tokens)
        sent = Scratch("cached experts' input", input_bytes + hits.nbytes)
        inputs = dense_rows(sent.at(0), n_tokens, job.in_width)
        evaluate(graph, x, inputs)
        router = weights.router._replace(biases=self._biases.get(layer))
        route(graph, scores, router, into=unsorted(memory=sent.at(input_bytes)))

        trip = _Trip(self._transfers, pool, job, hits, self.totals)
        graph.steps.append(HostStep("look up experts", trip.start, {"sent": sent, "hits": hits.expert_ids}))
        step.chosen_experts(pool.in_place_of(weights), LazyRows(inputs), hits, out, add, shared)
        sums = dense_rows(Scratch("missed experts' sums", job.result_bytes(n_tokens)).at(0), n_tokens, job.out_width)
        graph.steps.append(HostStep("missed experts", trip.finish, {"sums": sums.place}))
        step.combine(sums, out, add=True, shared=None)


class _Trip:
    """The host's two steps in one layer of a graph. Between them, both devices multiply."""

    def __init__(
        self, transfers: Transfers, pool: ExpertPool, job: MissesJob, hits: Routes, totals: Counter[str]
    ) -> None:
        self._transfers = transfers
        self._pool = pool
        self._job = job
        self._hits = hits
        self._totals = totals
        self._n_tokens = hits.n_choices // hits.n_used
        self._misses: Routes | None = None
        self._experts: list[int] = []
        self._has_misses = False

    def start(self, card: Device, places: Any) -> None:
        """Wait for the card's choices, start the CPU on the misses, and tell the card the slots of the hits."""
        transfers = self._transfers
        host = transfers.host
        job = self._job
        if not self._misses:
            self._misses = job.routes(host.device.facts, transfers.to_host.at(0), self._n_tokens)
        misses = self._misses
        host.device.wait()  # Ctrl-C may have left a job running, which reads what is now overwritten.
        card.copy(transfers.to_host, places["sent"], job.input_bytes(self._n_tokens) + misses.choices_bytes)
        card.wait()
        choices = host.device.read(misses.expert_ids, misses.choices_bytes, np.uint8)
        self._experts, weights = misses.unpack_choices(choices)

        slots = self._pool.slots.look_up(job.number, self._experts)
        n_misses = slots.count(MISSING)
        self._totals["misses"] += n_misses
        self._totals["hits"] += len(slots) - n_misses
        self._has_misses = n_misses > 0
        if self._has_misses:
            missed = [expert if slot == MISSING else -1 for expert, slot in zip(self._experts, slots, strict=True)]
            host.device.write(misses.expert_ids, misses.pack(missed, weights))
            host.start_job(job, self._n_tokens)
        card.queue_write(places["hits"], self._hits.pack(slots, weights))

    def finish(self, card: Device, places: Any) -> None:
        """Start to copy missed experts in while the CPU works, and then give the card the CPU's sums."""
        transfers = self._transfers
        host = transfers.host
        layer = self._job.number
        nbytes = self._job.result_bytes(self._n_tokens)
        if self._has_misses:
            start_copy = partial(self._pool.start_copy, card, transfers.host_network.experts[layer])
            self._totals["copied"] += self._pool.slots.admit(layer, self._experts, start_copy)
            host.device.wait()
        else:
            host.device.write(transfers.from_host, np.zeros(nbytes, np.uint8))
        card.copy(places["sums"], transfers.from_host, nbytes)
