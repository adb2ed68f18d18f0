"""The device memory that one attention call reads and writes, and the kernel arguments that name it."""

from dataclasses import dataclass
from typing import NamedTuple

from graphs.attention.spec import AttentionSpec
from graphs.cache import BatchIndex, HeadLayout, PagePool
from graphs.rows import Rows
from sycl_backend import Argument, Place, read_cl


class ExactParts(NamedTuple):
    """Partial results over the exact ends: the first and latest positions, which a quantized cache keeps in FP16."""

    out: Place | None = None
    """The outputs, as f32 [part][token][head][V's head size]."""
    lse: Place | None = None
    """Their log-sum-exps, as f32 [part][token][head]."""
    n_parts: int = 0


@dataclass(frozen=True)
class AttentionCall:
    """The buffers of one attention call. All but the cache's pages, the batch's index and `blocks` are f32."""

    pool: PagePool
    """The pages of K and V."""
    batch: BatchIndex
    """Each sequence's queries, length and page table."""
    queries: Place
    """Q as `graphs.cache.store` returns it: [token][head][head size, rounded up to 16]."""
    out: Rows
    """The result, as [token][head][V's head size]."""
    lse: Place
    """The natural log-sum-exp of each row of scores is written here, as [token][head]."""
    sinks: Place | None = None
    """Each head's sink logit."""
    bias: Place | None = None
    """All sequences' biases. `batch` says where each one lies."""
    slopes: Place | None = None
    """Each head's ALiBi slope."""
    blocks: Place | None = None
    """Each query's chosen blocks, as int32 [token][n_blocks]. They are distinct and in any order, and -1 is none."""
    exact: ExactParts = ExactParts()  # noqa: RUF009 - A tuple is immutable.
    """`attend` fills this in, for the last merge."""

    def needs_last_merge(self, spec: AttentionSpec) -> bool:
        """Say whether even a result over all of the path's keys must still go through the merge kernel.

        That kernel counts sinks and exact ends, and undoes the Hadamard rotation of V.
        """
        return bool(spec.sinks or spec.cache.layout.rotation_v or self.exact.n_parts)

    def arguments(self, spec: AttentionSpec) -> dict[str, Argument]:
        """Return the values of a kernel's POOL_PARAMETERS and CALL_PARAMETERS, and any BLOCK_PARAMETERS."""
        arguments = self.pool.arguments | self.score_arguments(spec)
        if spec.n_blocks:
            arguments |= {"blocks": self.blocks, "n_blocks": spec.n_blocks, "block_size": spec.block_size}
        return arguments

    def score_arguments(self, spec: AttentionSpec) -> dict[str, Argument]:
        """Return the values of a kernel's CALL_PARAMETERS."""
        return {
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
    """Return the source that every attention kernel starts with: the cache's readers, and call.cl."""
    return layout.code() + read_cl(__file__, "call")
