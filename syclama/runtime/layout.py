"""All memory of a context, described without a device. `syclama plan` prints it, and an engine allocates it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from dequant import Format, cache_format
from graphs.attention import WORKSPACE, AttentionSpec, Plan, Policy, plan, reserve
from graphs.cache import BatchIndex, CacheShape, HeadLayout, PagePool
from graphs.cache.pages import pages_for
from graphs.matmul.multiply import MatmulCase, prompt_variants
from graphs.matmul.product import PROMPT_TOKENS
from graphs.recurrent import DeltaShape, Move, StatePool
from graphs.rows import Rows
from sycl_backend import Arena, Buffer, DeviceFacts, Recording, ceil_div, footprint
from syclama.checks import whole_number
from syclama.runtime.forward import Forward, Sizes
from syclama.runtime.links import Links
from syclama.runtime.network import AttentionState, Network

PAGE_SIZE = 64
LOGIT_ROWS = 32  # computed at a time; a whole batch of logits would take hundreds of MiB
MAX_BATCH = 1 << 15
CHECKPOINTS = 4  # earlier recurrent states that a context can go back to


@dataclass(frozen=True)
class Settings:
    n_ctx: int
    type_k: Format
    type_v: Format
    n_ubatch: int
    policy: Policy
    rotate_kv: bool
    n_slots: int = 0  # sequences that run side by side, with finished ones kept for reuse; 0 for a lone sequence

    @classmethod
    def parse(
        cls, n_ctx: int, type_k: str, type_v: str, n_ubatch: int, attn: str, workspace_mib: float, rotate_kv: bool
    ) -> "Settings":
        n_ctx = whole_number("the context size", n_ctx, 1)
        n_ubatch = min(whole_number("the batch size", n_ubatch, 1, MAX_BATCH), n_ctx)
        policy = Policy.parse(attn, workspace_mib)
        return cls(n_ctx, cache_format(type_k), cache_format(type_v), n_ubatch, policy, bool(rotate_kv))

    def as_plain(self) -> dict[str, Any]:
        """For another process."""
        return vars(self) | {"type_k": self.type_k.name, "type_v": self.type_v.name, "policy": vars(self.policy)}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Settings":
        types: dict[str, Any] = {side: cache_format(plain[side]) for side in ("type_k", "type_v")}
        return replace(cls(**plain | types), policy=Policy(**plain["policy"]))


class Span(NamedTuple):
    """One sequence's part of a batch."""

    n_rows: int
    length: int  # of the sequence, with these rows
    n_wanted: int  # the last ones, which want logits


class Layout:
    """One device's. A card's has the layout of the CPU that helps it as its `host`."""

    def __init__(self, network: Network, facts: DeviceFacts, settings: Settings, links: Links | None = None) -> None:
        self.network, self.facts, self.settings, self.links = network, facts, settings, links or Links()
        self.host = Layout(network.host, network.host.weights.facts, settings, self.links) if network.host else None
        n_ctx, n_ubatch, n_sequences = settings.n_ctx, settings.n_ubatch, max(settings.n_slots, 1)
        self.part = part = network.weights.part
        own = {index: state for index, state in enumerate(network.states) if part.runs(index)}
        attending = {index: state for index, state in own.items() if isinstance(state, AttentionState)}
        self._shapes = {state: self._shape(state) for state in attending.values()}
        # Layers with the same window keep the same positions, so they share one page table, whichever device has them.
        self.capacities = {s.window: self._capacity(s.window) for s in network.states if isinstance(s, AttentionState)}
        self.page_span = PAGE_SIZE * part.period  # the positions that a page of the table covers
        n_pages = {window: pages_for(capacity, self.page_span, window) for window, capacity in self.capacities.items()}
        self.pools = {
            index: PagePool(facts, self._shapes[s], n_pages[s.window])
            for index, s in attending.items()
            if s.source is None
        }
        dealing = part.rank % part.period, part.period
        # The second key says whether it is for the wanted rows alone.
        self.batches = {
            (s.window, s.source is not None): BatchIndex(
                n_sequences, n_ubatch, n_sequences * n_pages[s.window], *dealing
            )
            for s in self._shapes
        }
        self.is_recurrent = any(isinstance(state, DeltaShape) for state in network.states)
        self.n_kept_states = settings.n_slots and settings.n_slots + 1  # of finished sequences
        self.n_state_slots = max(1 + CHECKPOINTS, 2 * settings.n_slots + self.n_kept_states)
        self.state_pools = {
            index: StatePool(s, self.n_state_slots) for index, s in own.items() if isinstance(s, DeltaShape)
        }
        self.moves = Buffer(4 * len(Move._fields) * n_sequences if self.state_pools else 0)
        self.inputs = Buffer(3 * 4 * n_ubatch)  # tokens, positions, and the rows that want logits
        self.logit_rows = min(LOGIT_ROWS, n_ubatch) if part.holds("output.weight") else 0
        self.hidden = _lasting(0 if part.is_host else n_ubatch, network.width)
        self.logits = _lasting(self.logit_rows, network.n_vocab)

        fullest = [Span(n_ubatch, n_ctx, n_ubatch)], [Span(1, n_ctx, 1)] * min(n_sequences, n_ubatch)
        largest = [spec for spans in fullest for spec in self.specs(spans).values()]
        self.attention_bytes = max((reserve(spec, facts, settings.policy) for spec in largest), default=0)
        self._fitted = replace(settings.policy, budget=self.attention_bytes)
        samples = [*self._samples(n_ubatch, facts), *self._samples(1, facts)]
        samples += [self.record_logits(0, self.logit_rows)] if self.logit_rows else []
        self.kernels = [kernel for sample in samples for kernel in sample.kernels]
        if facts.family == "gpu" and n_ubatch >= PROMPT_TOKENS:
            samples += self._samples(PROMPT_TOKENS - 1, facts)
        noted = (note for sample in samples for note in sample.tunable)
        self.matmuls = list(dict.fromkeys(note for note in noted if isinstance(note, MatmulCase)))
        samples += [sample for other in self._other_choices() for sample in self._samples(n_ubatch, other)]
        self.arena = Arena(*(sample.demand() for sample in samples), {(WORKSPACE, 0): self.attention_bytes})

    def _samples(self, n_tokens: int, facts: DeviceFacts) -> Iterator[Recording]:
        """What runs here for a batch of that size."""
        part, layers = self.part, range(len(self.network.states))
        if any(map(part.runs, layers)):
            span = Span(n_tokens, self.settings.n_ctx if n_tokens == 1 else n_tokens, n_tokens)
            yield self.record_layers(Sizes(n_tokens, n_tokens), self.plans([span]), facts)
        for layer in filter(part.sends_experts, layers if part.is_host else ()):
            yield self.record_experts(layer, n_tokens)

    def _other_choices(self) -> Iterator[DeviceFacts]:
        """Each candidate of each matmul wins in one of these, so that memory does not depend on what is measured."""
        facts = replace(self.facts, matmul=None, rejected=frozenset())
        if facts.kind == "gpu" or self.facts.matmul or facts.fastest:
            prompts = (case for case in self.matmuls if case.is_prompt)
            choices = [[(c.job, name) for name in prompt_variants(facts, c.format, bool(c.n_experts))] for c in prompts]
            for turn in range(max(map(len, choices), default=0)):
                yield replace(facts, fastest=frozenset(pair for pairs in choices for pair in pairs[turn : turn + 1]))

    def _capacity(self, window: int | None) -> int:
        """A window for each slot, and one more for a finished prompt. Each may straddle two pages."""
        settings = self.settings
        if window is None:
            return settings.n_ctx
        return min(
            settings.n_ctx, window + settings.n_ubatch + settings.n_slots * (window + 3 * PAGE_SIZE * self.part.period)
        )

    @property
    def rewinds(self) -> bool:
        """Whether a sequence can go back to any earlier length."""
        return not self.is_recurrent and not any(self.capacities)

    def _shape(self, state: AttentionState) -> CacheShape:
        settings = self.settings
        heads = HeadLayout(state.head_dim, state.head_dim_v, settings.type_k, settings.type_v, settings.rotate_kv)
        return CacheShape(state.n_kv_heads, heads, state.window, PAGE_SIZE)

    def specs(self, spans: Sequence[Span]) -> dict[AttentionState, AttentionSpec]:
        """The attention of each kind of layer that has any rows in this batch."""
        specs = {}
        for state, shape in self._shapes.items():
            rows = [(span.n_rows if state.source is None else span.n_wanted, span.length) for span in spans]
            if counts := [count for count, _ in rows if count]:
                n_keys = max(min(length, (state.window or length) + count - 1) for count, length in rows if count)
                sizes = state.n_heads, max(counts), ceil_div(n_keys, self.part.period), sum(counts), len(counts)
                sinks = state.sinks and not self.part.rank % self.part.period  # they count once
                specs[state] = AttentionSpec(shape, *sizes, scale=state.scale, softcap=state.softcap, sinks=sinks)
        return specs

    def plans(self, spans: Sequence[Span]) -> dict[AttentionState, Plan]:
        plans = {}
        for state, spec in self.specs(spans).items():
            plans[state] = plan(spec, self.facts, self.settings.policy)
            if plans[state].workspace_bytes > self.attention_bytes:
                plans[state] = plan(spec, self.facts, self._fitted)
        return plans

    def check_prompt(self, start: int, end: int) -> None:
        """Plan the longest batches from `start` to `end`, so that a path refuses before any work."""
        for first in range(start, end, self.settings.n_ubatch)[-2:]:
            last = min(first + self.settings.n_ubatch, end)
            self.plans([Span(last - first, last, 0)])
        if self.host:
            self.host.check_prompt(start, end)

    def record_layers(
        self, sizes: Sizes, plans: dict[AttentionState, Plan], facts: DeviceFacts | None = None
    ) -> Recording:
        step = Forward(self, sizes, plans, facts)
        self.network.hidden(step)
        return step.recording

    def record_experts(self, layer: int, n_tokens: int) -> Recording:
        step = Forward(self, Sizes(n_tokens, 0), {})
        self.network.experts(step, layer)
        return step.recording

    def record_logits(self, first: int, count: int) -> Recording:
        step = Forward(self, Sizes(count, count), {})
        self.network.logits(step, self.hidden.part(first, count), self.logits.part(0, count))
        return step.recording

    @property
    def sites(self) -> list["Layout"]:
        """In the order in which they run."""
        return [self.host, self] if self.host else [self]

    @property
    def state_buffers(self) -> list[Buffer]:
        return [pool.buffer for pool in self.state_pools.values()]

    @property
    def cache_buffers(self) -> list[Buffer]:
        return [buffer for pool in self.pools.values() for buffer in pool.buffers] + self.state_buffers

    @property
    def window_saving_bytes(self) -> int:
        """How much more the windowed layers would take if they kept every position."""
        whole = pages_for(self.settings.n_ctx, self.page_span, None)
        windowed = [pool for pool in self.pools.values() if pool.shape.window]
        return max(0, sum(whole * pool.shape.page_bytes - footprint(pool.buffers) for pool in windowed))

    @property
    def workspace_buffers(self) -> list[Buffer]:
        lasting = [self.inputs, self.moves, self.hidden.place.buffer, self.logits.place.buffer]
        return lasting + [batch.buffer for batch in self.batches.values()] + self.arena.buffers

    @property
    def kv_bytes(self) -> int:
        return footprint(self.cache_buffers)

    @property
    def workspace_bytes(self) -> int:
        return footprint(self.workspace_buffers)


def _lasting(count: int, width: int) -> Rows:
    rows = Rows.scratch(count, width)
    return replace(rows, place=Buffer(rows.place.buffer.nbytes).at(0))
