"""Collects what /metrics reports, in Prometheus's format."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from syclama.pool import PooledModel
from syclama.server.hosting import Hosting, Runner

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
_COUNTERS = _TOTALS | {"model_loads": "Times that the model was loaded."}
_GAUGES = {
    "model_loaded": "Whether the model is loaded.",
    "requests_running": "Answers in slots.",
    "requests_waiting": "Answers in the queue, and requests that wait for the model to load.",
    "pages_active": "Pages of the cache that are active.",
    "pages_cached": "Pages of the cache that are cached.",
    "pages_free": "Pages of the cache that are free.",
    "cache_ram_bytes": "Sequences in host memory.",
    "pages": "Pages of the cache.",
}


class Metrics:
    """Counts responses by status, and reads all other figures from the engines each time that they are scraped."""

    def __init__(self, hosting: Hosting) -> None:
        self._hosting = hosting
        self._registry = CollectorRegistry()
        self.responses = Counter("syclama_responses", "Responses by status.", ["status"], registry=self._registry)
        ProcessCollector(registry=self._registry)

    def report(self, models: Sequence[PooledModel[Runner]]) -> bytes:
        """Return the server's figures and those of `models`, none of which is woken for it."""
        of_models = CollectorRegistry()
        of_models.register(_ModelMetrics(self._hosting, models))
        return generate_latest(self._registry) + generate_latest(of_models)


class _ModelMetrics(Collector):
    """Each figure has its model's name as a label, unless the server has only the model of -m."""

    def __init__(self, hosting: Hosting, models: Sequence[PooledModel[Runner]]) -> None:
        self._hosting = hosting
        self._models = models

    def _figures(self, model: PooledModel[Runner]) -> dict[str, int]:
        record = self._hosting.records[model.name]
        figures = dict.fromkeys(_GAUGES, 0) | {name: record.totals[name] for name in _TOTALS}
        figures["model_loads"] = model.n_loads
        figures["requests_waiting"] = len(model.waiters)
        if runner := record.runner:
            stats = runner.engine.stats()
            for name in _TOTALS:
                figures[name] += stats.totals.get(name, 0)
            figures["model_loaded"] = 1
            figures["requests_running"] = len(stats.running)
            figures["requests_waiting"] += max(runner.worker.n_unfinished - len(stats.running), 0)
            figures |= {f"pages_{state}": count for state, count in runner.worker.pages.items()}
            figures["cache_ram_bytes"] = stats.host_cache_bytes
            figures["pages"] = runner.engine.cache.n_pages
        return figures

    def collect(self) -> Iterator[Metric]:
        labels = ["model"] if self._hosting.options.routes_by_name else []
        by_model = {model.name: self._figures(model) for model in self._models}
        for name, description in (_COUNTERS | _GAUGES).items():
            family_type = CounterMetricFamily if name in _COUNTERS else GaugeMetricFamily
            family = family_type(f"syclama_{name}", description, labels=labels)
            for model_name, figures in by_model.items():
                family.add_metric([model_name] if labels else [], figures[name])
            yield family
        allocated = sum(device.allocated_bytes for device in self._hosting.devices)
        yield GaugeMetricFamily("syclama_device_bytes", "Memory that is allocated on the devices.", allocated)
