"""Grouped-query attention with RoPE."""

from dataclasses import replace
from typing import Any

from graphs.norm import Gating, Norm, RowSlices
from graphs.rope import Rope
from graphs.rows import Rows
from graphs.rowwise import LazyRows
from syclama.layers.decoder import Decoder
from syclama.layers.network import AttentionState
from syclama.layers.step import Step


def head_size(model: Decoder, key: str = "key_length") -> int:
    return model.size(f"attention.{key}", model.n_embd // model.layer_size("attention.head_count", model.n_layers - 1))


class Attention:
    def __init__(
        self,
        model: Decoder,
        index: int,
        rope: Rope | None,
        *,
        head_norms: bool = False,  # Q and K pass through an RMS norm, head by head
        value_norm: bool = False,  # V does, with no weight; it may then come from K's projection
        gated: bool = False,  # each head of Q is followed by a gate for that head's result
        **state: Any,
    ) -> None:
        """`state` overrides what the metadata says of the `AttentionState`."""
        self._index, self._rope, self._gated = index, rope, gated
        s, divisible = replace(_read_state(model, index), **state), model.weights.divisible_heads
        kv_heads, heads = divisible(s.n_kv_heads, "KV heads"), divisible(s.n_heads, "heads")
        self.n_kv_heads = s.n_kv_heads  # undivided
        self.state = replace(s, n_heads=heads.n_chosen, n_kv_heads=kv_heads.n_chosen)
        if rope and rope.dims > s.head_dim:
            raise model.weights.fault(f"RoPE cannot turn {rope.dims} of a head's {s.head_dim} values")
        rows = {"attn_q": heads.times(s.head_dim * (1 + gated))}
        if s.kv_source_layer is None:
            rows |= {"attn_k": kv_heads.times(s.head_dim), "attn_v": kv_heads.times(s.head_dim_v)}
            if value_norm and not any(f"blk.{index}.{name}.weight" in model.weights for name in ("attn_v", "attn_qkv")):
                del rows["attn_v"]
        else:
            model.weights.ignore(*(f"blk.{index}.{name}." for name in ("attn_k", "attn_v", "attn_k_norm")))
        self._qkv = model.projection(index, model.n_embd, **rows)
        self._q_norm = model.norm(index, "attn_q_norm", s.head_dim) if head_norms else None
        self._k_norm = (
            model.norm(index, "attn_k_norm", s.head_dim) if head_norms and s.kv_source_layer is None else None
        )
        self._v_norm = Norm(None, model.epsilon) if value_norm else None
        self._sinks = model.vector(index, "attn_sinks", heads) if s.sinks else None
        self.out = model.projection(index, heads.times(s.head_dim_v), attn_output=model.n_embd)

    def __call__(self, step: Step, x: LazyRows) -> Rows:
        state = self.state

        def normed(rows: Rows, size: int, norm: Norm | None) -> Rows:
            return step.norm_gate_add(RowSlices.of(rows, size), norm) if norm else rows

        q, *others = step.matmul(x, self._qkv)
        heads = RowSlices(q, state.n_heads, state.head_dim, state.head_dim * (1 + self._gated))
        queries, kv = step.norm_gate_add(heads, self._q_norm) if self._q_norm or self._gated else q, None
        if others:
            kv = normed(others[0], state.head_dim, self._k_norm), normed(others[-1], state.head_dim_v, self._v_norm)
        attended = step.attention(self._index, queries, kv, self._rope, self._sinks)
        if self._gated:
            gates = heads._replace(rows=q.columns(state.head_dim, q.width - state.head_dim))
            step.norm_gate_add(RowSlices.of(attended, state.head_dim), gate=(Gating.SIGMOID, gates), out=attended)
        return attended


def _read_state(model: Decoder, index: int) -> AttentionState:
    n_heads = model.layer_size("attention.head_count", index)
    n_kv_heads = model.layer_size("attention.head_count_kv", index, n_heads)
    if n_heads % n_kv_heads:
        raise model.weights.fault(f"its {n_heads} heads do not divide among {n_kv_heads} KV heads")
    scale = model.real("attention.scale", 0.0) or None
    return AttentionState(n_heads, n_kv_heads, head_size(model), head_size(model, "value_length"), scale=scale)
