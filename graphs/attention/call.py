"""The memory that one attention call works on."""

from dataclasses import dataclass
from typing import NamedTuple

from graphs.attention.spec import AttentionSpec
from graphs.cache import BatchIndex, HeadLayout, PagePool
from graphs.rows import Rows
from sycl_backend import Argument, Place, read_cl


class ExactParts(NamedTuple):
    """The results over the exact ends, for the last merge: [part][token][head]."""

    out: Place | None = None
    lse: Place | None = None
    n_parts: int = 0


@dataclass(frozen=True)
class AttentionCall:
    pool: PagePool
    batch: BatchIndex
    queries: Place  # from `store`
    out: Rows  # [token][head][V's head size]
    lse: Place  # [token][head], natural log
    sinks: Place | None = None
    bias: Place | None = None
    slopes: Place | None = None
    exact: ExactParts = ExactParts()  # noqa: RUF009 - a tuple

    def needs_last_merge(self, spec: AttentionSpec) -> bool:
        return bool(spec.sinks or spec.cache.layout.rotation_v or self.exact.n_parts)

    def arguments(self, spec: AttentionSpec) -> dict[str, Argument]:
        """A kernel's POOL_PARAMETERS and CALL_PARAMETERS."""
        return self.pool.arguments | {
            "segments": self.batch.buffer,
            "n_segments": spec.n_sequences,
            "pages": self.batch.pages(spec.n_sequences, spec.n_rows),
            "queries": self.queries,
            "n_heads": spec.n_heads,
            "score_scale": spec.score_scale,
            "causal": spec.causal,
            "window": spec.cache.window or 0,
            "softcap": spec.softcap,
            "has_bias": spec.bias,
            "biases": self.bias,
            "has_alibi": spec.alibi,
            "slopes": self.slopes,
        }


def call_code(layout: HeadLayout) -> str:
    return layout.code() + read_cl(__file__, "call")
