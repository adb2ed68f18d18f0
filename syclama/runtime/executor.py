"""`ModelExecutor` runs one batch through a model's layers, on whichever devices of this process they were placed.

When part of a model is offloaded, the "host" is the CPU that runs it. An attention "path" is one way to compute
attention, such as oneDNN's fused graph or our tiled kernel, and a `Plan` is the path that was chosen for a batch.
"""

import weakref
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from graphs.attention import Plan
from sycl_backend import Device, Error, default_backend
from syclama.runtime.attention import Plans
from syclama.runtime.batch import BatchShape, Input, RowCounts
from syclama.runtime.kv_cache import KVCacheManager
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.runner import DeviceRunner


class ModelExecutor:
    """Allocates a context's memory plan, and runs forward passes. Its `cache` owns the sequences."""

    def __init__(self, device: Device, memory_plan: MemoryPlan) -> None:
        self.device = device
        self.memory_plan = memory_plan
        # If part of the model is offloaded, the CPU's runner comes first.
        self.runners: list[DeviceRunner] = []
        if memory_plan.host:
            host_runner = DeviceRunner(default_backend().host(memory_plan.host.facts), memory_plan.host)
            self.runners.append(host_runner)
            # A strong reference would make a cycle, which would keep the memory after the executor is gone.
            memory_plan.transfers.host = weakref.proxy(host_runner)
        self.runners.append(DeviceRunner(device, memory_plan))
        self.cache = KVCacheManager(self.runners, caches_prefixes=memory_plan.settings.n_slots > 0)
        # This has the latest attention plan for each path and kind of layer, the most recent last.
        self.plans: dict[Hashable, Plan] = {}
        self.peak_workspace_bytes = 0  # No attention plan that has run needed more.
        self.latest_paths: list[str] = []  # The latest pass took these attention paths.

    def forward(
        self, batch: Sequence[Input], logits: np.ndarray | None = None, hidden: np.ndarray | None = None
    ) -> None:
        """Evaluate `batch`, and append it to the cache. If that fails, nothing is appended.

        `logits` is [rows with logits, n_vocab], in the batch's order. `hidden` is [output rows, n_embd], and gets what
        the output layer reads: first for the rows with logits, and then for the hidden-only rows.
        """
        self._check_spans(batch)
        starts = {each.seq_id: self.cache.length(each.seq_id) for each in batch}
        try:
            self._run_layers(batch, self._shape(batch, starts))
            self.runners[-1].read_results(logits, hidden)
        except BaseException:
            for seq_id, start in starts.items():
                self.cache.truncate(start, seq_id)
            raise

    def _check_spans(self, batch: Sequence[Input]) -> None:
        n_embd = self.memory_plan.network.n_embd
        for each in batch:
            for span in each.spans:
                width = span.embeddings.shape[1]
                if width != n_embd:
                    raise Error(f"a span's embeddings have {width} values each, and this model needs {n_embd}")

    def _shape(self, batch: Sequence[Input], starts: Mapping[Hashable, int]) -> BatchShape:
        rows = {each.seq_id: len(each.tokens) for each in batch}
        # The sequences that have logits come first, as their output rows do.
        outputs = Counter({each.seq_id: each.n_logits for each in batch if each.n_logits})
        outputs.update({each.seq_id: each.n_hidden_only for each in batch if each.n_hidden_only})
        lengths = {seq_id: starts[seq_id] + n_rows for seq_id, n_rows in rows.items()}
        if self.memory_plan.host:  # The CPU would compute the padding's experts in full, so there is no padding.
            return BatchShape(RowCounts.exact(rows), RowCounts.exact(outputs), lengths)
        n_ubatch = self.memory_plan.settings.n_ubatch
        return BatchShape(RowCounts.padded(rows, n_ubatch), RowCounts.padded(outputs, n_ubatch), lengths)

    def _before_layers(self, batch: Sequence[Input]) -> None:
        """Let a subclass act once `batch` has been planned, and so can no longer be refused."""

    def _run_layers(self, batch: Sequence[Input], shape: BatchShape) -> None:
        # Planning comes first, since an attention path may refuse the batch.
        plans_by_runner = [runner.memory_plan.attention.plans(shape) for runner in self.runners]
        self._before_layers(batch)
        self.latest_paths = []
        self.cache.allocate(shape)
        for runner, plans in zip(self.runners, plans_by_runner, strict=True):
            runner.run_layers(batch, shape, plans)
            if runner.apply_failures():  # A kernel variant has failed, and another one has done its work.
                self._record_plans(runner, runner.memory_plan.attention.plans(shape))
            else:
                self._record_plans(runner, plans)

    def _record_plans(self, runner: DeviceRunner, plans: Plans) -> None:
        """Keep what `--explain` and the benchmarks report."""
        for layer_kind, plan in plans.items():
            key = (plan.path, layer_kind, runner.memory_plan.shard.is_host)
            self.plans.pop(key, None)
            self.plans[key] = plan
            self.latest_paths.append(plan.path)
            self.peak_workspace_bytes = max(self.peak_workspace_bytes, plan.workspace_bytes)
