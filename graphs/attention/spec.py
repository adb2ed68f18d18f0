"""The description of one attention call, and the plan that is made for it."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from graphs.cache import CacheShape
from sycl_backend import format_bytes


@dataclass(frozen=True)
class AttentionSpec:
    cache: CacheShape
    n_heads: int
    n_queries: int  # of the sequence that has most
    n_keys: int  # that the queries of one sequence can see, at most
    n_rows: int  # queries of all sequences
    n_sequences: int = 1
    causal: bool = True
    scale: float | None = None
    softcap: float = 0.0
    sinks: bool = False
    bias: bool = False
    alibi: bool = False

    @property
    def gqa_ratio(self) -> int:
        """Query heads for each KV head."""
        return self.n_heads // self.cache.n_kv_heads

    def keys_within(self, flops: int) -> int:
        """How many keys the longest sequence's queries can attend to in that much work."""
        layout = self.cache.layout
        return flops // (2 * self.n_queries * self.n_heads * (layout.head_dim + layout.head_dim_v))

    @property
    def score_scale(self) -> float:
        return self.cache.layout.head_dim**-0.5 if self.scale is None else self.scale


@dataclass(frozen=True)
class Proposal:
    """How a path would run a spec."""

    tiling: Hashable  # the path's own sizes
    workspace_bytes: int
    detail: str


class Unsuitable(Exception):
    """A path cannot run a spec. The message says why."""

    def __init__(self, reason: str, budget_helps: bool = True) -> None:
        super().__init__(reason)
        self.budget_helps = budget_helps


@dataclass(frozen=True)
class Plan:
    path: str
    workspace_bytes: int
    reasons: tuple[str, ...]  # "path: why", first for the chosen path and then for each that was passed over
    detail: str
    spec: AttentionSpec = field(repr=False)
    tiling: Hashable = field(repr=False)

    def __str__(self) -> str:
        spec, layout = self.spec, self.spec.cache.layout
        head = (
            f"{self.path}: {spec.n_queries} queries, {spec.n_keys} keys, {layout.type_k}/{layout.type_v} cache, "
            f"workspace {format_bytes(self.workspace_bytes)} ({self.detail})"
        )
        chosen, *others = self.reasons
        return "\n".join([head, f"  because {chosen.partition(': ')[2]}", *(f"  not {reason}" for reason in others)])
