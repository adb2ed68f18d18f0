"""Builds the command graph of one tile's pass through an image encoder. That needs no device."""

from functools import cached_property

from graphs.attention import AttentionCall, Plan, attend
from graphs.cache import store
from graphs.norm import norm_gate_add
from graphs.patches import add_table_rows, patch_pixels, patch_rope_table
from graphs.rope import RopeTable
from graphs.rows import Rows
from sycl_backend import CommandGraph, DeviceFacts, Place, Scratch
from syclama.runtime.encoder.buffers import TileBuffers
from syclama.vision import ImageEncoder
from syclama.vision.step import EncoderStep


class TileStep(EncoderStep):
    """Implements the operations that need the tile's buffers. `n_tokens` includes padding."""

    def __init__(
        self, encoder: ImageEncoder, buffers: TileBuffers, facts: DeviceFacts, n_tokens: int, plan: Plan | None
    ) -> None:
        super().__init__(CommandGraph(facts))
        self._encoder = encoder
        self._buffers = buffers
        self._n_tokens = n_tokens
        self._n_patches = n_tokens * encoder.merge**2
        self._plan = plan

    def record(self) -> CommandGraph:
        """Record the whole pass, which leaves the tokens' embeddings in their buffer."""
        parts = self._encoder.forward(self)
        embeddings = self._buffers.embeddings.part(0, self._n_tokens)
        for part, out in zip(parts, embeddings.split_columns(*(part.width for part in parts)), strict=True):
            norm_gate_add(self.graph, part, out=out)
        return self.graph

    def patches(self) -> Rows:
        encoder = self._encoder
        buffers = self._buffers
        size = encoder.patch_size
        out = Rows.scratch(self._n_patches, 3 * size * size)
        return patch_pixels(
            self.graph, buffers.pixels, buffers.tile_width, buffers.coordinates, size, encoder.mean, encoder.std, out
        )

    def add_positions(self, x: Rows, table: Place) -> Rows:
        buffers = self._buffers
        n_terms = self._encoder.n_position_terms
        return add_table_rows(self.graph, x, table, buffers.position_indices, buffers.position_weights, n_terms)

    @cached_property
    def _rope_table(self) -> RopeTable | None:
        attention = self._encoder.attention
        if not attention or not attention.rope:
            return None
        return patch_rope_table(self.graph, attention.rope, self._buffers.coordinates, self._n_patches)

    def attention(self, q: Rows, k: Rows, v: Rows) -> Rows:
        pool = self._buffers.pool
        index = self._buffers.index
        assert pool and self._plan
        queries = store(self.graph, pool, q=q, kv=(k, v), slots=index.slots(1), table=self._rope_table)
        out = Rows.scratch(q.count, q.width)
        n_heads = self._plan.spec.n_heads
        log_sum_exp = Scratch(("lse", n_heads), 4 * q.count * n_heads)
        attend(self.graph, self._plan, AttentionCall(pool, index, queries, out, log_sum_exp))
        return out
