"""All memory of a context on one device, described without it. `syclama plan` prints it, and an engine allocates it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from graphs.attention import WORKSPACE
from graphs.matmul.multiply import MatmulCase, prefill_variants
from graphs.matmul.product import MIN_PREFILL_TOKENS
from sycl_backend import Arena, Buffer, CommandGraph, DeviceFacts, footprint
from syclama.layers.network import Network
from syclama.runtime.attention import AttentionPlanner
from syclama.runtime.batch import BatchShape
from syclama.runtime.forward import Passes, PassSizes
from syclama.runtime.settings import ContextSettings
from syclama.runtime.states import State, states_for
from syclama.runtime.states.state import Saved
from syclama.runtime.transfers import Transfers
from syclama.weights import Weights


class MemoryPlan:
    """A card's has the layout of the CPU that helps it as its `host`. That of a draft head counts as part of it."""

    def __init__(
        self,
        network: Network,
        facts: DeviceFacts,
        settings: ContextSettings,
        transfers: Transfers | None = None,
        lent: Sequence[State] = (),
        like: "MemoryPlan | None" = None,
    ) -> None:
        """`like` one with another cache, it is a quick estimate that cannot run: its passes are not recorded anew."""
        self.network, self.settings, self.shard = network, settings, network.weights.shard
        self.transfers = transfers = transfers or Transfers()
        self.host: MemoryPlan | None = None
        if network.host:
            headless = replace(settings, head=None)
            self.host = MemoryPlan(
                network.host, network.host.weights.facts, headless, transfers, like=like and like.host
            )
        self.states = states_for(network, facts, settings, lent)
        self.head: MemoryPlan | None = None
        if settings.head:
            self.head = MemoryPlan(settings.head, facts, settings.for_head(), lent=self.states, like=like and like.head)
        self.attention = AttentionPlanner(network, facts, settings)
        self.passes = Passes(network, self.states, transfers, settings)
        self._demands: list[Any] = like._demands if like else [sample.scratch_sizes() for sample in self._record(facts)]
        self.arena = Arena(*self._demands, {(WORKSPACE, 0): self.attention.workspace_bytes})

    def _record(self, facts: DeviceFacts) -> list[CommandGraph]:
        """Passes that between them need all the scratch memory and kernels of any other."""
        network, settings, passes = self.network, self.settings, self.passes
        samples = [*self._samples(settings.n_ubatch, facts), *self._samples(1, facts)]
        samples += [passes.output(facts, 0, passes.logit_rows)] if passes.logit_rows else []
        samples += [passes.hidden_states(facts, settings.n_ubatch)] if network.target else []
        self.kernels = [kernel for sample in samples for kernel in sample.kernels]
        if facts.hardware.family == "gpu" and settings.n_ubatch >= MIN_PREFILL_TOKENS:
            samples += self._samples(MIN_PREFILL_TOKENS - 1, facts)
        noted = (note for sample in samples for note in sample.tunable_ops)
        self.matmuls = list(dict.fromkeys(note for note in noted if isinstance(note, MatmulCase)))
        return samples + [each for other in self._other_choices() for each in self._samples(settings.n_ubatch, other)]

    @property
    def facts(self) -> DeviceFacts:
        return self.attention.facts

    def _samples(self, n_rows: int, facts: DeviceFacts) -> Iterator[CommandGraph]:
        """What runs here for a batch of that size."""
        shard, layers = self.shard, self.network.layers
        if any(map(shard.runs_layer, layers)):
            plans = self.attention.plans(
                BatchShape.of((n_rows, self.settings.n_ctx if n_rows == 1 else n_rows, n_rows))
            )
            yield self.passes.layers(facts, PassSizes(n_rows, n_rows), plans)
        for layer in filter(shard.offloads_experts, layers if shard.is_host else ()):
            yield self.passes.experts(facts, layer, n_rows)

    def _other_choices(self) -> Iterator[DeviceFacts]:
        """Each candidate of each matmul wins in one of these, so that memory does not depend on what is measured."""
        facts = self.facts.with_overrides(matmul=None).with_tuning(rejected=frozenset())
        if facts.hardware.kind == "gpu" or self.facts.overrides.matmul or facts.tuning.fastest:
            prompts = (case for case in self.matmuls if case.is_prefill)
            choices = [
                [(c.tuning_key, name) for name in prefill_variants(facts, c.format, bool(c.n_experts))] for c in prompts
            ]
            for turn in range(max(map(len, choices), default=0)):
                yield facts.with_tuning(fastest=frozenset(pair for pairs in choices for pair in pairs[turn : turn + 1]))

    @property
    def per_device(self) -> list["MemoryPlan"]:
        """With its host's, as they run."""
        return [self.host, self] if self.host else [self]

    @property
    def can_rewind(self) -> bool:
        """Whether a sequence can go back to any earlier length."""
        return all(state.can_rewind for memory_plan in self.per_device for state in memory_plan.states)

    def saved(self, length: int, n_exact: int) -> list[tuple[State, Saved]]:
        """The tensors that hold a sequence of that length."""
        states = (state for memory_plan in self.per_device for state in memory_plan.states)
        return [(state, saved) for state in states for saved in state.saved(length, n_exact)]

    def check_prefill(self, start: int, end: int) -> None:
        """Refuse, before any work, positions that an attention path cannot take."""
        for memory_plan in self.per_device:
            memory_plan.attention.check_prefill(start, end)

    @property
    def cache_buffers(self) -> list[Buffer]:
        return [buffer for state in self.states for buffer in state.buffers]

    @property
    def workspace_buffers(self) -> list[Buffer]:
        indexes = [buffer for state in self.states for buffer in state.index_buffers]
        return self.passes.buffers + indexes + self.arena.buffers

    @property
    def kv_bytes(self) -> int:
        return footprint(self.cache_buffers) + (self.head.kv_bytes if self.head else 0)

    @property
    def workspace_bytes(self) -> int:
        return footprint(self.workspace_buffers) + (self.head.workspace_bytes if self.head else 0)

    @property
    def weights(self) -> list[Weights]:
        return [own.network.weights for own in (self, self.head) if own]

    @property
    def weights_bytes(self) -> int:
        return sum(weights.nbytes for weights in self.weights)

    @property
    def unloaded_bytes(self) -> int:
        return sum(weights.nbytes for weights in self.weights if not weights.is_loaded)
