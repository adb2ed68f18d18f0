"""The buffers that one context needs on one device, computed without allocating them.

`syclama plan` prints a `MemoryPlan`, and a `ModelExecutor` allocates one. To learn how much scratch memory the layers
need, a plan builds a few sample graphs that between them need as much as any other. They have only the layers that
sample_layers.py chooses.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from graphs import sampling, vocabulary
from graphs.attention import WORKSPACE
from graphs.experts import ExpertsCase
from graphs.matmul.multiply import MatmulCase, variants_by_scratch
from graphs.matmul.problem import MIN_PREFILL_TOKENS
from sycl_backend import Arena, Buffer, CommandGraph, DeviceFacts, footprint
from sycl_backend.arena import Slot
from syclama.layers.block_drafter import BlockDrafter
from syclama.layers.network import Network
from syclama.runtime.attention import AttentionPlanner, Plans
from syclama.runtime.batch import BatchShape
from syclama.runtime.encoder import EncoderPlan
from syclama.runtime.expert_cache.cache import ExpertCache
from syclama.runtime.expert_cache.job import MAX_CACHED_TOKENS, jobs_for_misses
from syclama.runtime.expert_cache.sizing import MIB, share_of
from syclama.runtime.forward import GraphSizes
from syclama.runtime.graph_builder import GraphBuilder
from syclama.runtime.host_jobs import HostJob, LookUpJob, host_jobs, one_job_of_each_shape
from syclama.runtime.samples import Needs, remembered, settings_key, without_cache_types
from syclama.runtime.selection import selection_graph
from syclama.runtime.settings import ContextSettings
from syclama.runtime.stages import latest_facts
from syclama.runtime.states import LayerState, SavedTensor, states_for
from syclama.runtime.streaming.crossing import Crossing, find_crossing
from syclama.runtime.streaming.host_mixers import MixerJob, mixer_jobs
from syclama.runtime.transfers import Transfers
from syclama.vision import ImageEncoder
from syclama.weights import Weights

# A drafter with fewer tokens than this always takes its whole output layer, which costs it little.
_MIN_VOCABULARY_FOR_SUBSETS = 16384


class MemoryPlan:
    """The cache, the workspace and the kernels of one device.

    If part of the model is offloaded to the CPU, `host` is the CPU's plan, and its bytes are not counted in this one.
    Nor are those of `earlier_cards`, which are the other cards' plans if several divide the layers.
    If the model has a draft head, `head` is its plan, and its bytes are counted, since it is on the same device.
    So are those of an image encoder, unless it runs on the CPU beside a card.
    """

    def __init__(
        self,
        network: Network,
        facts: DeviceFacts,
        settings: ContextSettings,
        transfers: Transfers | None = None,
        target_states: Sequence[LayerState] = (),
        like: "MemoryPlan | None" = None,
    ) -> None:
        """Plan a context. All stages and a draft head share `transfers`. Only a draft head is given `target_states`.

        `like` is a plan that differs only in its cache. Its scratch sizes are then reused and no graph is built, which
        gives a quick estimate that cannot run.
        """
        self.network = network
        self.settings = settings
        self.shard = network.weights.shard
        self.transfers = transfers or Transfers()
        self.host: MemoryPlan | None = None
        if network.host:
            self.transfers.host_network = network.host
            self.host = self._plan_stage(network.host, like.host if like else None)
        self.earlier_cards: list[MemoryPlan] = [
            self._plan_stage(stage, like.earlier_cards[index] if like else None)
            for index, stage in enumerate(network.earlier_cards)
        ]
        self.states = states_for(network, facts, settings, target_states)
        self.head: MemoryPlan | None = None
        if settings.head:
            like_head = like.head if like else None
            self.head = MemoryPlan(settings.head, facts, settings.for_head(), self.transfers, self.states, like_head)
        self.attention = AttentionPlanner(network, facts, settings)
        self.graph_builder = GraphBuilder(network, self.states, self.transfers, settings)
        cache_bytes = share_of(network, network, MIB * (settings.moe_cache_mib or 0))
        self.expert_cache = ExpertCache.within(cache_bytes, network, facts, self.transfers)
        self.graph_builder.expert_cache = self.expert_cache
        self.jobs: list[HostJob] = like.jobs if like else [*host_jobs(network), *mixer_jobs(network)]
        if settings.moe_cache_mib and not like:
            self.jobs += jobs_for_misses(self.jobs, network)
        self.job_buffers = self._plan_job_buffers()
        self.scratch_sizes: list[dict[Slot, int]] = like.scratch_sizes if like else self._measure_samples()
        self.arena = Arena(*self.scratch_sizes, {(WORKSPACE, 0): self.attention.workspace_bytes})

    def _plan_stage(self, stage: Network, like: "MemoryPlan | None") -> "MemoryPlan":
        """Plan the same context on the device of an earlier stage."""
        settings = replace(self.settings, head=None, image_plan=None)
        if settings.moe_cache_mib and not stage.weights.shard.is_host:
            settings = replace(settings, moe_cache_mib=share_of(stage, self.network, settings.moe_cache_mib))
        return MemoryPlan(stage, latest_facts(stage), settings, self.transfers, like=like)

    def _max_job_rows(self, job: HostJob, n_tokens: int) -> int:
        return job.max_rows(self.network, n_tokens, min(n_tokens, self.graph_builder.buffers.max_logit_rows))

    def _plan_job_buffers(self) -> list[Buffer]:
        """Size the pinned memory for the largest input and the largest results of a host's jobs."""
        if not self.jobs:
            return []
        rows = {job: self._max_job_rows(job, self.settings.n_ubatch) for job in self.jobs}
        self.transfers.to_host = Buffer(max(job.sent_bytes(n_rows) for job, n_rows in rows.items()))
        self.transfers.from_host = Buffer(max(job.result_bytes(n_rows) for job, n_rows in rows.items()))
        return [self.transfers.to_host, self.transfers.from_host]

    @property
    def host_multiplies(self) -> bool:
        """Whether the CPU does more for the cards than to look up embeddings."""
        if not self.host:
            return False
        return bool(self.shard.offload.n_layers) or not all(isinstance(job, LookUpJob) for job in self.host.jobs)

    def crossing(self) -> Crossing | None:
        """Return the batch size from which the cards stream weights, if they have any to stream."""
        cards = [(plan.network, plan.facts) for plan in self.per_device if plan.graph_builder.streaming]
        return find_crossing(cards) if cards else None

    def _measure_samples(self) -> list[dict[Slot, int]]:
        """Return the scratch sizes. Also set `kernels`, to compile, and `matmuls` and `fused_experts`, to tune."""
        facts = self.facts
        n_ubatch = self.settings.n_ubatch
        full_batch = self._needs_of(n_ubatch)
        samples = [full_batch, self._needs_of(1), Needs.of(self._output_graphs())]
        if self.expert_cache.n_slots:
            samples.append(self._needs_of(min(n_ubatch, MAX_CACHED_TOKENS)))
        self.kernels = [kernel for sample in samples for kernel in sample.kernels]

        # A GPU multiplies smaller batches with other kernels, so the largest such batch is a sample too.
        if facts.hardware.family == "gpu" and n_ubatch >= MIN_PREFILL_TOKENS:
            samples.append(self._needs_of(MIN_PREFILL_TOKENS - 1))
        operations = dict.fromkeys(operation for sample in samples for operation in sample.tunable_ops)
        self.matmuls = [each for each in operations if isinstance(each, MatmulCase)]
        self.fused_experts = [each for each in operations if isinstance(each, ExpertsCase)]

        # The ranges of a subset take the kernels that the tuner has chosen for other sizes, or else the default ones.
        if self.uses_vocabulary_subsets:
            subset = vocabulary.subset_with_unequal_ranges(self.network.n_vocab)
            counts = (1, self.graph_builder.buffers.n_logit_rows)
            samples.append(Needs.of(self.graph_builder.logits(facts, 0, count, subset=subset) for count in counts))
            self.kernels += samples[-1].kernels

        samples.append(self._needs_of_other_kernels(full_batch))
        return [Needs.joined(samples).scratch_sizes]

    def _key_of(self, n_rows: int) -> Hashable:
        n_cached_experts = self.expert_cache.n_slots if n_rows <= MAX_CACHED_TOKENS else 0
        return self.facts, n_rows, n_cached_experts

    def _needs_of(self, n_rows: int) -> Needs:
        """Measure the graphs of a batch with the kernels that will run."""
        plans = [plan for sample in self._sample_plans(n_rows) for plan in sample.values()]
        key = (self._key_of(n_rows), settings_key(self.settings), *plans)
        return remembered(self.network, key, lambda: Needs.of(self._graphs_for(n_rows, self.facts)))

    def _needs_of_other_kernels(self, full_batch: Needs) -> Needs:
        """Measure what other matmul kernels would add to a `full_batch`. That does not depend on the cache's types."""
        n_ubatch = self.settings.n_ubatch

        def measure() -> Needs:
            graphs = (graph for facts in self._other_facts() for graph in self._graphs_for(n_ubatch, facts))
            return Needs.of(graphs).scratch_beyond(full_batch)

        key = ("other kernels", self._key_of(n_ubatch), without_cache_types(settings_key(self.settings)))
        return remembered(self.network, key, measure)

    def _other_facts(self) -> Iterator[DeviceFacts]:
        # Without the fused kernels, experts take a batch in parts of the largest size that is never fused.
        if fused := {case.variant for case in self.fused_experts}:
            yield self.facts.with_tuning(rejected=self.facts.tuning.rejected | fused)
        yield from self._other_tuning_results()

    def _output_graphs(self) -> Iterator[CommandGraph]:
        """Build the largest graphs that turn the last layer's output into logits, candidates and hidden states."""
        builder = self.graph_builder
        buffers = builder.buffers
        n_ubatch = self.settings.n_ubatch
        if buffers.n_logit_rows:
            yield builder.logits(self.facts, 0, buffers.n_logit_rows)
        if buffers.can_sample and sampling.is_available(self.facts):
            yield builder.top_k(self.facts, buffers.logits, k=1)
            yield builder.take_tokens(self.facts, buffers.predicted_tokens, n_ubatch)
        if self.network.target:
            yield builder.hidden_states(self.facts, n_ubatch)
        pool = self.head.graph_builder.buffers.hidden_pool if self.head else buffers.hidden_pool
        if pool:
            yield builder.to_pool(self.facts, min(n_ubatch, pool.rows.count), pool)

    def _sample_plans(self, n_rows: int) -> list[Plans]:
        """Plan a batch's attention. With an indexer, a short context and a full one have different graphs."""
        n_ctx = self.settings.n_ctx
        plans = self.attention.plans(BatchShape.of((n_rows, n_ctx if n_rows == 1 else n_rows, n_rows)))
        if not any(state.indexer and n_ctx > state.indexer.max_dense_length for state in plans):
            return [plans]
        full = self.attention.plans(BatchShape.of((n_rows, n_ctx, n_rows)))
        return [self.attention.with_selection(plans, selects=False), full]

    def _graphs_for(self, n_rows: int, facts: DeviceFacts) -> Iterator[CommandGraph]:
        """Build the graphs that this device runs for a batch of `n_rows`."""
        for plans in self._sample_plans(n_rows):
            yield from self._graphs_with(plans, n_rows, facts)

    def _graphs_with(self, plans: Plans, n_rows: int, facts: DeviceFacts) -> Iterator[CommandGraph]:
        builder = self.graph_builder
        # Of all that is given as embeddings, only deepstack's features need scratch memory.
        sizes = GraphSizes(n_rows, n_rows, has_embeddings=self.network.n_deepstack_layers > 0, is_sample=True)
        if builder.layers_of(sizes):
            # A streamed graph has every matmul, so it alone shows what other tuning results would need.
            if facts is self.facts or not builder.streaming:
                yield builder.layers(facts, sizes, plans)
            if builder.streaming:
                yield builder.layers(facts, sizes._replace(is_streamed=True), plans)
        if isinstance(self.network, BlockDrafter):
            yield builder.layers(facts, sizes._replace(n_outputs=0), plans)
            if self.network.selector:
                yield selection_graph(builder, facts, 0, min(n_rows, builder.buffers.n_logit_rows), 1)[0]
        for job in self._sample_jobs:
            job_sizes = sizes if isinstance(job, MixerJob) else GraphSizes(self._max_job_rows(job, n_rows), 0)
            yield builder.host_job(facts, job, job_sizes, plans)

    @cached_property
    def _sample_jobs(self) -> list[HostJob]:
        return list(one_job_of_each_shape(self.network, self.jobs))

    def _other_tuning_results(self) -> Iterator[DeviceFacts]:
        """Yield facts in which each variant of each matmul wins once, so that memory does not depend on tuning."""
        facts = self.facts.with_overrides(matmul=None).with_tuning(rejected=frozenset())
        has_a_choice = facts.hardware.kind == "gpu" or self.facts.overrides.matmul or facts.tuning.fastest
        if not has_a_choice:
            return
        candidates = [(case.tuning_key, variants_by_scratch(facts, case)) for case in self.matmuls if case.is_prefill]
        for index in range(max((len(variants) for _, variants in candidates), default=0)):
            winners = frozenset((key, variants[index]) for key, variants in candidates if index < len(variants))
            yield facts.with_tuning(fastest=winners)

    @property
    def facts(self) -> DeviceFacts:
        """The device's facts, without the kernel variants that have failed since the plan was made."""
        return self.attention.facts

    @property
    def uses_vocabulary_subsets(self) -> bool:
        """Whether this is a drafter's plan, and its logits may be limited to a subset of the vocabulary."""
        is_large = self.network.n_vocab >= _MIN_VOCABULARY_FOR_SUBSETS
        return self.settings.is_drafter and is_large and vocabulary.VARIANT not in self.facts.tuning.rejected

    @property
    def per_device(self) -> list["MemoryPlan"]:
        """The host's plan, the earlier cards' and this one. The layers run in that order."""
        return [plan for plan in (self.host, *self.earlier_cards, self) if plan]

    def _all_states(self) -> list[LayerState]:
        return [state for memory_plan in self.per_device for state in memory_plan.states]

    @property
    def can_rewind(self) -> bool:
        """Whether a sequence can go back to any earlier length. A sliding window or a recurrent state cannot."""
        return all(state.can_rewind for state in self._all_states())

    @property
    def has_exact_ends(self) -> bool:
        """Whether the cache is quantized, and keeps each sequence's first and last positions in FP16 as well."""
        return any(state.exact_page_bytes for state in self._all_states())

    def saved_tensors(self, length: int, n_exact: int) -> list[SavedTensor]:
        """List the tensors that a sequence of `length` is saved as, by a context whose `kv_exact` is `n_exact`."""
        return [tensor for state in self._all_states() for tensor in state.saved_tensors(length, n_exact)]

    def cache_figures(self) -> Counter[str]:
        """Return the sizes and layer counts of each kind of cache on this device, added up."""
        return sum((state.figures() for state in self.states), Counter[str]())

    def check_prefill(self, start: int, end: int) -> None:
        """Refuse, before any work, a prefill from `start` to `end` that the chosen attention path cannot take."""
        for memory_plan in self.per_device:
            memory_plan.attention.check_prefill(start, end)

    @property
    def cache_buffers(self) -> list[Buffer]:
        return [buffer for state in self.states for buffer in state.buffers]

    @property
    def workspace_buffers(self) -> list[Buffer]:
        indexes = [buffer for state in self.states for buffer in state.index_buffers]
        for_host_weights = self.streaming_buffers + self.expert_cache.buffers
        return self.graph_builder.buffers.all + indexes + self.arena.buffers + for_host_weights

    @property
    def streaming_buffers(self) -> list[Buffer]:
        """The part of the workspace through which streamed weights pass."""
        return self.graph_builder.streaming.buffers if self.graph_builder.streaming else []

    @property
    def image_encoder(self) -> ImageEncoder | None:
        """The model's image encoder, on whichever device it runs."""
        return self.settings.image_plan.encoder if self.settings.image_plan else None

    @property
    def own_image_plan(self) -> EncoderPlan | None:
        """The image encoder's plan, if it runs on this device."""
        plan = self.settings.image_plan
        return plan if plan and plan.facts.hardware.family == self.facts.hardware.family else None

    @property
    def kv_bytes(self) -> int:
        return footprint(self.cache_buffers) + (self.head.kv_bytes if self.head else 0)

    @property
    def workspace_bytes(self) -> int:
        own_bytes = footprint(self.workspace_buffers + self.job_buffers)
        return own_bytes + sum(plan.workspace_bytes for plan in (self.head, self.own_image_plan) if plan)

    @property
    def expert_cache_bytes(self) -> int:
        """This part of `workspace_bytes` caches experts that are in host memory."""
        return footprint(self.expert_cache.buffers)

    @property
    def weights(self) -> list[Weights]:
        """The model's weights on this device, its draft head's, and its image encoder's."""
        weights = [memory_plan.network.weights for memory_plan in (self, self.head) if memory_plan]
        if image_plan := self.own_image_plan:
            weights.append(image_plan.encoder.weights)
        return weights

    @property
    def weights_bytes(self) -> int:
        return sum(weights.nbytes for weights in self.weights)

    @property
    def unloaded_bytes(self) -> int:
        """The bytes of weights that are not on the device yet."""
        return sum(weights.nbytes for weights in self.weights if not weights.is_loaded)
