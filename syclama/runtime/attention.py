"""Chooses the attention path for each kind of layer in a batch, within a workspace that is reserved once."""

from dataclasses import replace

from graphs.attention import AttentionSpec, Plan, max_workspace_bytes, plan
from graphs.attention.onednn_layout import OnednnTiling
from sycl_backend import DeviceFacts, ceil_div
from syclama.layers.network import AttentionState, IndexerShape, Network
from syclama.runtime.batch import BatchShape, RowCounts
from syclama.runtime.int8_rule import Int8Rule
from syclama.runtime.settings import ContextSettings
from syclama.runtime.states import cache_shape

# Layers that declare equal `AttentionState`s are of one kind, and share a plan.
Plans = dict[AttentionState, Plan]


def _query_rows(state: AttentionState, batch: BatchShape) -> RowCounts:
    """Return the rows that a layer attends from. One that reads another's cache has only the rows with outputs."""
    return batch.rows if state.kv_source_layer is None else batch.outputs


def _with_selection(spec: AttentionSpec, indexer: IndexerShape, selects: bool) -> AttentionSpec:
    """Make `spec` attend to the blocks that the indexer chooses, or else to as many keys as it can without it."""
    spec = replace(spec, block_size=indexer.block_size)
    if selects:
        return replace(spec, n_blocks=indexer.n_blocks + 1)  # The last is the block that is still open.
    return replace(spec, n_blocks=0, n_keys=min(spec.n_keys, max(indexer.max_dense_length, spec.n_queries)))


class AttentionPlanner:
    """Plans the attention of one device's layers. It needs only the device's facts, and not the device."""

    def __init__(self, network: Network, facts: DeviceFacts, settings: ContextSettings) -> None:
        self.facts = facts
        self._settings = settings
        self._shard = network.weights.shard
        self._int8 = Int8Rule(network, settings).mode
        self._always_selects = settings.policy.mode == "sparse"
        self._cache_shapes = {
            state: cache_shape(state, settings)
            for layer, state in enumerate(network.states)
            if self._shard.runs_layer(layer) and isinstance(state, AttentionState)
        }
        self.workspace_bytes = self._max_workspace_bytes()
        self._policy_within_workspace = replace(settings.policy, budget=self.workspace_bytes)

    def _max_workspace_bytes(self) -> int:
        """Return the workspace that the largest prefill batch and the largest decode batch need, in a full context."""
        n_ctx = self._settings.n_ctx
        n_ubatch = self._settings.n_ubatch
        prefill = BatchShape.of((n_ubatch, n_ctx, n_ubatch))
        decode = BatchShape.of(*[(1, n_ctx, 1)] * min(self._settings.n_sequences, n_ubatch))
        specs = [*self.specs_up_to(prefill), *self.specs_up_to(decode)]
        return max((max_workspace_bytes(spec, self.facts, self._settings.policy) for spec in specs), default=0)

    def specs(self, batch: BatchShape) -> dict[AttentionState, AttentionSpec]:
        """Describe the attention of each kind of layer that has any rows in `batch`, without its padding."""
        return {state: self._spec(state, batch) for state in self._cache_shapes if _query_rows(state, batch).counts}

    def specs_up_to(self, batch: BatchShape) -> list[AttentionSpec]:
        """Return the batch's specs, and for each sparse one the largest dense spec, which a shorter context has."""
        specs = []
        for state, spec in self.specs(batch).items():
            specs.append(spec)
            if state.indexer and spec.n_blocks and not self._always_selects:
                specs.append(_with_selection(spec, state.indexer, selects=False))
        return specs

    def _spec(self, state: AttentionState, batch: BatchShape) -> AttentionSpec:
        counts = _query_rows(state, batch).counts
        n_keys = 0
        for seq_id, count in counts.items():
            length = batch.lengths[seq_id]
            n_visible = min(length, state.window + count - 1) if state.window else length
            n_keys = max(n_keys, n_visible)
        # When ranks split the context, each has every `period`-th key, and only the first counts the sinks.
        period = self._shard.period
        spec = AttentionSpec(
            self._cache_shapes[state],
            state.n_heads,
            n_queries=max(counts.values()),
            n_keys=ceil_div(n_keys, period),
            n_rows=sum(counts.values()),
            n_sequences=len(counts),
            scale=state.scale,
            softcap=state.softcap,
            sinks=state.sinks and self._shard.rank % period == 0,
            causal=state.causal,
            int8=self._int8,
        )
        if not state.indexer:
            return spec
        return _with_selection(spec, state.indexer, self._always_selects or n_keys > state.indexer.max_dense_length)

    def plans(self, batch: BatchShape) -> Plans:
        """Choose a path for each kind of layer. This raises an `Error` if the path that the user chose cannot run."""
        return {state: self._plan(spec) for state, spec in self.specs(batch).items()}

    def _plan(self, spec: AttentionSpec) -> Plan:
        unlimited = plan(spec, self.facts, self._settings.policy)
        if unlimited.workspace_bytes <= self.workspace_bytes:
            return unlimited
        return plan(spec, self.facts, self._policy_within_workspace)

    def with_selection(self, plans: Plans, selects: bool) -> Plans:
        """Plan the layers with an indexer again, as in a context that is long enough to need it, or else too short."""
        selects = selects or self._always_selects
        return {
            state: self._plan(_with_selection(each.spec, state.indexer, selects)) if state.indexer else each
            for state, each in plans.items()
        }

    def padded(self, plans: Plans, batch: BatchShape) -> Plans:
        """Plan the same paths again, for the batch's sizes with its padding."""
        padded_plans = {}
        for state, exact in plans.items():
            sizes = _query_rows(state, batch).sizes
            if sizes == (exact.spec.n_rows, exact.spec.n_sequences, exact.spec.n_queries):
                padded_plans[state] = exact
                continue
            spec = replace(exact.spec, n_rows=sizes.n_rows, n_sequences=sizes.n_sequences, n_queries=sizes.longest)
            if isinstance(exact.tiling, OnednnTiling):  # oneDNN is called for each sequence's real rows.
                padded_plans[state] = replace(exact, spec=spec)
            else:
                policy = replace(self._policy_within_workspace, mode=exact.path)
                padded_plans[state] = plan(spec, self.facts, policy)
        return padded_plans

    def check_prefill(self, start: int, end: int) -> None:
        """Plan the last two batches of a prefill, which have the most keys, so that a path refuses before any work."""
        n_ubatch = self._settings.n_ubatch
        for first in range(start, end, n_ubatch)[-2:]:
            last = min(first + n_ubatch, end)
            self.plans(BatchShape.of((last - first, last, 0)))
