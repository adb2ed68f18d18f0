"""All memory of a context, described without a device. `syclama plan` prints it, and an engine allocates it."""

from dataclasses import dataclass, replace

from dequant import Format, cache_format
from graphs.attention import WORKSPACE, AttentionSpec, Plan, Policy, plan, reserve
from graphs.cache import BatchIndex, CacheShape, HeadLayout, PagePool
from graphs.cache.pages import pages_for
from graphs.rows import Rows
from sycl_backend import Arena, Buffer, DeviceFacts, Recording, footprint
from syclama.checks import whole_number
from syclama.runtime.forward import Forward
from syclama.runtime.network import AttentionState, Network

PAGE_SIZE = 64
LOGIT_ROWS = 32  # computed at a time; a whole batch of logits would take hundreds of MiB
MAX_BATCH = 1 << 15


@dataclass(frozen=True)
class Settings:
    n_ctx: int
    type_k: Format
    type_v: Format
    n_ubatch: int
    policy: Policy
    rotate_kv: bool

    @classmethod
    def parse(
        cls, n_ctx: int, type_k: str, type_v: str, n_ubatch: int, attn: str, workspace_mib: float, rotate_kv: bool
    ) -> "Settings":
        n_ctx = whole_number("the context size", n_ctx, 1)
        n_ubatch = min(whole_number("the batch size", n_ubatch, 1, MAX_BATCH), n_ctx)
        policy = Policy.parse(attn, workspace_mib)
        return cls(n_ctx, cache_format(type_k), cache_format(type_v), n_ubatch, policy, bool(rotate_kv))


class Layout:
    def __init__(self, network: Network, facts: DeviceFacts, settings: Settings) -> None:
        self.network, self.facts, self.settings = network, facts, settings
        n_ctx, n_ubatch = settings.n_ctx, settings.n_ubatch
        self._shapes = {state: self._shape(state) for state in network.states}
        # Layers with the same window keep the same positions, so they share one page table.
        self.capacities = {s.window: min(n_ctx, s.window + n_ubatch) if s.window else n_ctx for s in network.states}
        n_pages = {window: pages_for(capacity, PAGE_SIZE, window) for window, capacity in self.capacities.items()}
        self.pools = [PagePool(facts, self._shapes[state], n_pages[state.window]) for state in network.states]
        self.batches = {window: BatchIndex(1, n_ubatch, count) for window, count in n_pages.items()}
        self.inputs = Buffer(3 * 4 * n_ubatch)  # tokens, positions, and the rows that want logits
        self.logit_rows = min(LOGIT_ROWS, n_ubatch)
        self.hidden = _lasting(n_ubatch, network.width)
        self.logits = _lasting(self.logit_rows, network.n_vocab)

        largest = self.specs(n_ubatch, n_ctx).values()
        self.attention_bytes = max(reserve(spec, facts, settings.policy) for spec in largest)
        self._fitted = replace(settings.policy, budget=self.attention_bytes)
        samples = [self.record_layers(n, n, self.plans(n, n)) for n in {n_ubatch, 1}]
        samples.append(self.record_logits(0, self.logit_rows))
        self.kernels = [kernel for sample in samples for kernel in sample.kernels]
        self.arena = Arena(*(sample.demand() for sample in samples), {(WORKSPACE, 0): self.attention_bytes})

    def _shape(self, state: AttentionState) -> CacheShape:
        settings = self.settings
        heads = HeadLayout(state.head_dim, state.head_dim_v, settings.type_k, settings.type_v, settings.rotate_kv)
        return CacheShape(state.n_kv_heads, heads, state.window, PAGE_SIZE)

    def _spec(self, state: AttentionState, n_tokens: int, length: int) -> AttentionSpec:
        n_keys = min(length, state.window + n_tokens - 1) if state.window else length
        shape = self._shapes[state]
        return AttentionSpec(
            shape,
            state.n_heads,
            n_tokens,
            n_keys,
            n_tokens,
            scale=state.scale,
            softcap=state.softcap,
            sinks=state.sinks,
        )

    def specs(self, n_tokens: int, length: int) -> dict[AttentionState, AttentionSpec]:
        """Each kind of layer's attention for a batch that brings its sequence to `length`."""
        return {state: self._spec(state, n_tokens, length) for state in self._shapes}

    def plans(self, n_tokens: int, length: int) -> dict[AttentionState, Plan]:
        plans = {}
        for state, spec in self.specs(n_tokens, length).items():
            plans[state] = plan(spec, self.facts, self.settings.policy)
            if plans[state].workspace_bytes > self.attention_bytes:
                plans[state] = plan(spec, self.facts, self._fitted)
        return plans

    def check_prompt(self, start: int, end: int) -> None:
        """Plan the longest batches from `start` to `end`, so that a path refuses before any work."""
        for first in range(start, end, self.settings.n_ubatch)[-2:]:
            last = min(first + self.settings.n_ubatch, end)
            self.plans(last - first, last)

    def record_layers(self, n_tokens: int, n_wanted: int, plans: dict[AttentionState, Plan]) -> Recording:
        step = Forward(self, n_tokens, n_wanted, plans)
        self.network.hidden(step)
        return step.recording

    def record_logits(self, first: int, count: int) -> Recording:
        step = Forward(self, count, count, {})
        self.network.logits(step, self.hidden.part(first, count), self.logits.part(0, count))
        return step.recording

    @property
    def cache_buffers(self) -> list[Buffer]:
        return [buffer for pool in self.pools for buffer in pool.buffers]

    @property
    def workspace_buffers(self) -> list[Buffer]:
        lasting = [self.inputs, self.hidden.place.buffer, self.logits.place.buffer]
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
