"""`ModelExecutor` runs one batch through a model's layers, on whichever devices of this process they were placed.

When part of a model is offloaded, the "host" is the CPU that runs it. An attention "path" is one way to compute
attention, such as oneDNN's fused graph or our tiled kernel, and a `Plan` is the path that was chosen for a batch.

`forward` waits for a batch and reads its whole logits. On a GPU, `submit` only queues it, with the top-k of its logits.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from graphs import sampling
from graphs.attention import Plan
from graphs.attention.tiled import uses_int8
from graphs.vocabulary import VocabularySubset
from sycl_backend import Device, Error
from syclama.layers.network import AttentionState
from syclama.runtime import pipeline
from syclama.runtime.attention import Plans
from syclama.runtime.batch import BatchShape, Input, RowCounts, two_way_positions
from syclama.runtime.device_sampler import DeviceSampler
from syclama.runtime.encoder import EncoderRunner
from syclama.runtime.hidden_pool import PooledState
from syclama.runtime.int8_report import Int8Use, uses_of
from syclama.runtime.kv_cache import KVCacheManager
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.pending import PendingToken, resolved
from syclama.runtime.residency import guarding_mapped_weights
from syclama.runtime.runner import DeviceRunner
from syclama.runtime.scoring import Target, score_rows
from syclama.runtime.stages import device_of
from syclama.sampling import Logprobs


class _PlanKind(NamedTuple):
    """An attention plan that has run replaces the earlier one of its kind."""

    path: str
    int8: bool
    layer_kind: AttentionState
    stage: int  # This is the index of its runner.


class ModelExecutor:
    """Allocates a context's memory plan, and runs forward passes. Its `cache` owns the sequences."""

    def __init__(self, device: Device, memory_plan: MemoryPlan) -> None:
        self.device = device
        self.memory_plan = memory_plan
        # The CPU's runner comes first, if it has a part. The last runner, on `device`, has the output layer.
        self.runners = [DeviceRunner(device_of(plan.network, device), plan) for plan in memory_plan.per_device]
        if memory_plan.host:
            # A strong reference would make a cycle, which would keep the memory after the executor is gone.
            memory_plan.transfers.host = weakref.proxy(self.runners[0])
            self.runners[0].allocate_job_buffers([runner.device for runner in self.runners[1:]])
        for runner in self.runners:
            runner.memory_plan.expert_cache.attach(runner.device)
        self.cache = KVCacheManager(self.runners, caches_prefixes=memory_plan.settings.n_slots > 0)
        self._sampler = DeviceSampler(self.runners[-1]) if memory_plan.graph_builder.buffers.can_sample else None
        self._host_multiplies = memory_plan.host_multiplies
        self.image_encoder: EncoderRunner | None = None  # `Devices.load` sets it, if the plan has one.
        self.crossing = memory_plan.crossing()
        self.n_streamed_batches = 0
        # A batch that starts on another device, or on several ranks, needs its tokens on the host.
        is_alone = not self._host_multiplies and not memory_plan.earlier_cards
        self._takes_pending_tokens = is_alone and memory_plan.shard.size == 1
        # This has the latest attention plan for each path and kind of layer, the most recent last.
        self.plans: dict[_PlanKind, Plan] = {}
        self.peak_workspace_bytes = 0  # No attention plan that has run needed more.
        self.latest_paths: list[str] = []  # The latest pass took these attention paths.
        # A block drafter sets this. It is called for each part of a batch, while the last device has its taps.
        self.after_layers: Callable[[BatchShape], None] | None = None

    def forward(
        self, batch: Sequence[Input], logits: np.ndarray | None = None, hidden: np.ndarray | None = None
    ) -> None:
        """Evaluate `batch`, and append it to the cache. If that fails, nothing is appended.

        `logits` is [rows with logits, n_vocab], in the batch's order. `hidden` is [output rows, n_embd], and gets what
        the output layer reads: first for the rows with logits, and then for the hidden-only rows. Where the residual
        has several streams, wider rows get those, which a draft head needs, and then that state if there is room.
        """
        with self._appending(batch) as plain_batch:
            read_results = partial(pipeline.read_part, self.runners[-1].read_results, logits, hidden)
            self._run_layers(pipeline.parts_of(plain_batch, self.memory_plan), read_results)

    def forward_and_score(
        self, batch: Sequence[Input], requests: Sequence[Target | np.ndarray], hidden: np.ndarray
    ) -> list[Logprobs]:
        """Do as `forward` does, but return only the scores of the rows that have a `Target`, in the batch's order.

        `requests` has an item for each row with logits: a target, or an array to fill with the logits, [n_vocab].
        """
        runner = self.runners[-1]
        scores: list[Logprobs] = []

        def read_results(part: pipeline.Part) -> None:
            rows = part.logit_rows
            scores.extend(score_rows(runner, requests[rows.start : rows.stop], self.samples_on_device))
            pipeline.read_part(runner.read_results, None, hidden, part)

        with self._appending(batch) as plain_batch:
            self._run_layers(pipeline.parts_of(plain_batch, self.memory_plan), read_results)
        return scores

    def limit_vocabulary(self, subset: VocabularySubset | None) -> None:
        """Give later batches minus infinity for the tokens outside `subset`, and skip their rows. None ends that."""
        assert self.memory_plan.uses_vocabulary_subsets
        self.runners[-1].vocabulary_subset = subset

    @property
    def samples_on_device(self) -> bool:
        """Whether `submit` may be used."""
        return self._sampler is not None and sampling.is_available(self.memory_plan.facts)

    def submit(
        self,
        batch: Sequence[Input],
        picks: Sequence[sampling.Pick],
        n_candidates: int,
        hidden: Sequence[PooledState] = (),
        is_ahead: bool = False,
    ) -> list[PendingToken]:
        """Queue `batch` as `forward` would run it. Return a token for each row with logits, as its pick predicts it.

        `hidden` gets the output rows' hidden states, in `forward`'s order. A batch that `is_ahead` is queued before the
        previous one's tokens are sampled. It leaves that one's logits readable, and truncating the cache undoes it.
        """
        assert self._sampler
        with self._appending(batch) as plain_batch:
            parts = pipeline.parts_of(plain_batch, self.memory_plan)
            if any(part.n_outputs for part in parts[:-1]):  # Only the last part's output rows stay on the device.
                parts = [pipeline.whole(plain_batch)]
            self._run_layers(parts, is_undoable=is_ahead)
            if hidden:
                self.runners[-1].keep_hidden_states(hidden)
            return self._sampler.queue(picks, n_candidates, is_ahead) if picks else []

    def can_run_ahead(self, seq_ids: Sequence[Hashable]) -> bool:
        """Say whether these sequences' next tokens can be submitted before the host has sampled them."""
        if not self._sampler or not self._takes_pending_tokens or len(seq_ids) > self._sampler.max_rows_ahead:
            return False
        return self.cache.has_room(dict.fromkeys(seq_ids, 1))

    @contextmanager
    def _appending(self, batch: Sequence[Input]) -> Iterator[Sequence[Input]]:
        """Yield the batch as the runners can take it. If the body fails, take the batch out of the cache again."""
        self._check_spans(batch)
        if not self._takes_pending_tokens:
            batch = [self._with_plain_tokens(each) for each in batch]
        starts = {each.seq_id: self.cache.length(each.seq_id) for each in batch}
        try:
            with guarding_mapped_weights(self.memory_plan.network):
                yield batch
        except BaseException:
            for seq_id, start in starts.items():
                self.cache.truncate(start, seq_id)
            raise

    def _with_plain_tokens(self, rows: Input) -> Input:
        """Wait for any pending tokens. One that only a draft model has becomes 0, as it would on the device."""
        if not isinstance(rows.tokens[-1], PendingToken):
            return rows
        n_vocab = self.memory_plan.network.n_vocab
        return replace(rows, tokens=[token if token < n_vocab else 0 for token in map(resolved, rows.tokens)])

    def _check_spans(self, batch: Sequence[Input]) -> None:
        needed = self.memory_plan.network.span_width
        for each in batch:
            for span in each.spans:
                width = span.embeddings.shape[1]
                if width != needed:
                    raise Error(f"a span's embeddings have {width} values each, and this model needs {needed}")

    def _shape(self, batch: Sequence[Input], starts: Mapping[Hashable, int]) -> BatchShape:
        rows = {each.seq_id: len(each.tokens) for each in batch}
        # The sequences that have logits come first, as their output rows do.
        outputs = Counter({each.seq_id: each.n_logits for each in batch if each.n_logits})
        outputs.update({each.seq_id: each.n_hidden_only for each in batch if each.n_hidden_only})
        lengths = {seq_id: starts[seq_id] + n_rows for seq_id, n_rows in rows.items()}
        is_streamed = self.crossing is not None and self.crossing.streams(sum(rows.values()))
        if self._host_multiplies and not is_streamed:  # The CPU would compute the padding in full, so there is none.
            return BatchShape(RowCounts.exact(rows), RowCounts.exact(outputs), lengths)
        n_ubatch = self.memory_plan.settings.n_ubatch
        padded_rows = RowCounts.padded(rows, n_ubatch)
        return BatchShape(padded_rows, RowCounts.padded(outputs, n_ubatch), lengths, is_streamed=is_streamed)

    def _before_layers(self, batch: Sequence[Input]) -> None:
        """Let a subclass act once `batch` has been planned, and so can no longer be refused."""

    def _run_layers(
        self,
        parts: Sequence[pipeline.Part],
        after_part: Callable[[pipeline.Part], None] | None = None,
        is_undoable: bool = False,
    ) -> None:
        """Queue the layers for a batch's parts. `after_part` is called while the last device has a part's outputs."""
        lengths = {each.seq_id: self.cache.length(each.seq_id) for each in parts[0].batch}
        shapes = []
        for part in parts:
            two_way = two_way_positions(part.batch, lengths)
            shapes.append(self._shape(part.batch, lengths)._replace(is_undoable=is_undoable, two_way=two_way))
            lengths = dict(shapes[-1].lengths)
        # Planning comes first, since an attention path may refuse the batch.
        plans = [[runner.memory_plan.attention.plans(shape) for runner in self.runners] for shape in shapes]
        for part in parts:
            self._before_layers(part.batch)

        def run(index: int, stage: int) -> None:
            runner = self.runners[stage]
            self.cache.allocate(shapes[index], runner)
            runner.run_layers(parts[index].batch, shapes[index], plans[index][stage])
            if runner.apply_failures():  # A kernel variant has failed, and another one has done its work.
                for later in range(index, len(parts)):
                    plans[later][stage] = runner.memory_plan.attention.plans(shapes[later])
            if after_part and runner is self.runners[-1]:
                after_part(parts[index])
            if self.after_layers and runner is self.runners[-1]:
                self.after_layers(shapes[index])

        pipeline.run_overlapped(len(parts), len(self.runners), run)
        self.n_streamed_batches += sum(shape.is_streamed for shape in shapes)
        self.latest_paths = []
        for plans_by_runner in plans:
            for stage, stage_plans in enumerate(plans_by_runner):
                self._record_plans(stage, stage_plans)

    @property
    def int8_uses(self) -> list[Int8Use]:
        """Whether the matmuls and the attention that have run on each device used 8-bit integers, and why not."""
        uses = []
        for stage, runner in enumerate(self.runners):
            plans = [plan for kind, plan in list(self.plans.items()) if kind.stage == stage]
            uses += uses_of(runner.memory_plan, runner.largest_batch, plans)
        return uses

    @property
    def expert_totals(self) -> dict[str, int]:
        """The "hits" and "misses" of the cards' caches of experts, and the experts that were "copied" into them."""
        caches = [runner.memory_plan.expert_cache for runner in self.runners]
        return {name: sum(cache.totals[name] for cache in caches) for name in caches[0].totals}

    def _record_plans(self, stage: int, plans: Plans) -> None:
        """Keep what `--explain` and the benchmarks report."""
        for layer_kind, plan in plans.items():
            key = _PlanKind(plan.path, uses_int8(plan), layer_kind, stage)
            self.plans.pop(key, None)
            self.plans[key] = plan
            self.latest_paths.append(plan.path)
            self.peak_workspace_bytes = max(self.peak_workspace_bytes, plan.workspace_bytes)
