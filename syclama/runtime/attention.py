"""The attention plans of one device's layers, within a workspace that is reserved once."""

from dataclasses import replace

from graphs.attention import AttentionSpec, Plan, max_workspace_bytes, plan
from graphs.attention.onednn_layout import OnednnTiling
from sycl_backend import DeviceFacts, ceil_div
from syclama.layers.network import AttentionState, Network
from syclama.runtime.batch import BatchShape, RowCounts
from syclama.runtime.settings import ContextSettings
from syclama.runtime.states import cache_shape

Plans = dict[AttentionState, Plan]


def _rows_of(state: AttentionState, batch: BatchShape) -> RowCounts:
    return batch.rows if state.kv_source_layer is None else batch.wanted


class AttentionPlanner:
    def __init__(self, network: Network, facts: DeviceFacts, settings: ContextSettings) -> None:
        self.facts, self._settings, self._shard = facts, settings, network.weights.shard
        own = (state for layer, state in enumerate(network.states) if self._shard.runs_layer(layer))
        self._shapes = {state: cache_shape(state, settings) for state in own if isinstance(state, AttentionState)}
        n_ctx, n_ubatch = settings.n_ctx, settings.n_ubatch
        fullest = [(n_ubatch, n_ctx, n_ubatch)], [(1, n_ctx, 1)] * min(settings.n_sequences, n_ubatch)
        largest = [spec for sequences in fullest for spec in self.specs(BatchShape.of(*sequences)).values()]
        self.workspace_bytes = max((max_workspace_bytes(spec, facts, settings.policy) for spec in largest), default=0)
        self._fitted = replace(settings.policy, budget=self.workspace_bytes)

    def specs(self, batch: BatchShape) -> dict[AttentionState, AttentionSpec]:
        """The attention of each kind of layer that has any rows in this batch."""
        specs, shard = {}, self._shard
        for state, shape in self._shapes.items():
            if counts := _rows_of(state, batch).counts:
                rows = ((count, batch.lengths[seq_id]) for seq_id, count in counts.items())
                n_keys = max(min(length, (state.window or length) + count - 1) for count, length in rows)
                sizes = max(counts.values()), ceil_div(n_keys, shard.period), sum(counts.values()), len(counts)
                sinks = state.sinks and not shard.rank % shard.period  # they count once
                features = {"scale": state.scale, "softcap": state.softcap, "sinks": sinks, "causal": state.causal}
                specs[state] = AttentionSpec(shape, state.n_heads, *sizes, **features)  # type: ignore[arg-type]
        return specs

    def plans(self, batch: BatchShape) -> Plans:
        plans = {}
        for state, spec in self.specs(batch).items():
            plans[state] = plan(spec, self.facts, self._settings.policy)
            if plans[state].workspace_bytes > self.workspace_bytes:
                plans[state] = plan(spec, self.facts, self._fitted)
        return plans

    def with_fillers(self, plans: Plans, batch: BatchShape) -> Plans:
        """The same paths, for the batch's rounded sizes."""
        padded = {}
        for state, exact in plans.items():
            n_rows, n_sequences, longest = _rows_of(state, batch).sizes
            if (n_rows, n_sequences, longest) == (exact.spec.n_rows, exact.spec.n_sequences, exact.spec.n_queries):
                padded[state] = exact
                continue
            spec = replace(exact.spec, n_rows=n_rows, n_sequences=n_sequences, n_queries=longest)
            on_onednn = isinstance(exact.tiling, OnednnTiling)  # whose calls follow each sequence's own rows
            policy = replace(self._fitted, mode=exact.path)
            padded[state] = replace(exact, spec=spec) if on_onednn else plan(spec, self.facts, policy)
        return padded

    def check_prefill(self, start: int, end: int) -> None:
        """Plan the longest batches from `start` to `end`, so that a path refuses before any work."""
        for first in range(start, end, self._settings.n_ubatch)[-2:]:
            last = min(first + self._settings.n_ubatch, end)
            self.plans(BatchShape.of((last - first, last, 0)))
