"""The description of one attention call, and the plan that is made for it."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from graphs.cache import CacheShape, ExactEnds
from graphs.int8 import Int8Prefill
from sycl_backend import format_bytes


@dataclass(frozen=True)
class AttentionSpec:
    """The sizes and features of one attention call over a batch of sequences. It names no memory."""

    cache: CacheShape
    n_heads: int
    """The number of query heads."""
    n_queries: int
    """The largest number of queries that any one sequence has in the batch."""
    n_keys: int
    """The largest number of keys that any one sequence's queries can see."""
    n_rows: int
    """The number of queries of all sequences together."""
    n_sequences: int = 1
    causal: bool = True
    scale: float | None = None
    """The factor of Q times K. None means 1 / sqrt(head size)."""
    softcap: float = 0.0
    """Scores become softcap * tanh(score / softcap), unless this is 0."""
    sinks: bool = False
    """Each head has a logit that joins its softmax, and adds nothing to its output."""
    bias: bool = False
    """A tensor is added to the scores."""
    alibi: bool = False
    int8: Int8Prefill = Int8Prefill.OFF
    """Whether prefill over a quantized cache may round Q, K, V and the softmax weights to 8 bits."""
    int16: bool = False
    """Whether a CPU's prefill may multiply an f16 cache in 16-bit integers, which round about as finely as FP16."""
    n_blocks: int = 0
    """The width of `AttentionCall.blocks`: the most blocks that a query has chosen. With 0, attention is dense."""
    block_size: int = 0
    """The keys in a block. Beside an `n_blocks` of 0, it says that the queries would have chosen every block."""

    @property
    def gqa_ratio(self) -> int:
        """The number of query heads that share each KV head."""
        return self.n_heads // self.cache.n_kv_heads

    @property
    def score_scale(self) -> float:
        return self.cache.layout.head_dim**-0.5 if self.scale is None else self.scale

    @property
    def n_latest_exact_keys(self) -> int:
        """The most of a sequence's latest keys that its queries see in FP16, if the cache has exact ends."""
        ends = ExactEnds.of(self.cache)
        n_latest = ends.n_last + ends.step
        if self.cache.window:
            n_latest = min(n_latest, self.cache.window)
        return n_latest + self.n_queries


@dataclass(frozen=True)
class Proposal:
    """How one path would run a spec. The planner turns the first that it gets into the `Plan`."""

    tiling: Hashable
    """The sizes that the path has chosen, in a type of its own."""
    workspace_bytes: int
    detail: str
    """A description of the kernel and its sizes, for the user."""


class Unsuitable(Exception):
    """A path cannot run a spec. The message says why, and `budget_helps` whether a larger workspace would do."""

    def __init__(self, reason: str, budget_helps: bool = True) -> None:
        super().__init__(reason)
        self.budget_helps = budget_helps


@dataclass(frozen=True)
class Plan:
    """The path that an attention call takes, the memory that it needs, and the reasons for the choice."""

    path: str
    """One of "fused", "chunked", "tiled", "split" and "sparse"."""
    workspace_bytes: int
    reasons: tuple[str, ...]
    """Lines of the form "path: why". The first is for the chosen path, and the rest for those that were passed over.

    If 8-bit integers were allowed and not taken, a last line "8-bit integers: why" follows.
    """
    detail: str
    """A description of the kernel and its sizes."""
    spec: AttentionSpec = field(repr=False)
    tiling: Hashable = field(repr=False)
    """The sizes that the path has chosen. Plans whose tilings differ cannot share a recorded command graph."""

    def __str__(self) -> str:
        spec = self.spec
        layout = spec.cache.layout
        summary = (
            f"{self.path}: {spec.n_queries} queries, {spec.n_keys} keys, {layout.type_k}/{layout.type_v} cache, "
            f"workspace {format_bytes(self.workspace_bytes)} ({self.detail})"
        )
        why_chosen = self.reasons[0].partition(": ")[2]
        lines = [summary, f"  because {why_chosen}"]
        lines += [f"  not {reason}" for reason in self.reasons[1:]]
        return "\n".join(lines)
