"""Collects what /metrics reports, in Prometheus's format."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from syclama.server.worker import Worker

# This maps each of the engine's counters to its description.
_TOTALS = {
    "prompt_tokens": "Tokens in prompts.",
    "cached_tokens": "Tokens in prompts that were not evaluated again.",
    "generated_tokens": "Tokens generated.",
    "drafted_tokens": "Tokens guessed for speculative decoding.",
    "accepted_tokens": "Guessed tokens that were right.",
    "preemptions": "Times that an answer had to wait because the cache was full.",
    "expert_cache_hits": "Uses of offloaded experts that the card's cache had.",
    "expert_cache_misses": "Uses of offloaded experts that it left to the CPU.",
    "expert_cache_copied": "Experts copied into that cache.",
}


class Metrics(Collector):
    """Counts responses by status, and reads all other figures from the engine each time that they are scraped."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.registry = CollectorRegistry()
        self.responses = Counter("syclama_responses", "Responses by status.", ["status"], registry=self.registry)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        worker = self._worker
        stats = worker.engine.stats()
        for name, description in _TOTALS.items():
            yield CounterMetricFamily(f"syclama_{name}", description, stats.totals[name])
        n_running = len(stats.running)
        n_waiting = max(worker.n_unfinished - n_running, 0)
        yield GaugeMetricFamily("syclama_requests_running", "Answers in slots.", n_running)
        yield GaugeMetricFamily("syclama_requests_waiting", "Answers in the queue.", n_waiting)
        for state, count in worker.pages.items():
            yield GaugeMetricFamily(f"syclama_pages_{state}", f"Pages of the cache that are {state}.", count)
        yield GaugeMetricFamily("syclama_cache_ram_bytes", "Sequences in host memory.", stats.host_cache_bytes)
        yield GaugeMetricFamily("syclama_pages", "Pages of the cache.", worker.engine.cache.n_pages)
