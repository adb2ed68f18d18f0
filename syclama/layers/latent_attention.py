"""Attention over one latent for each token, which all heads share and which is both key and value.

The cache never sees the heads' own keys and values. The matrix that would make a head's keys is applied to its query,
and the one that would make its values to its result.
"""

from gguf_io import TensorInfo
from graphs.rope import Rope
from graphs.rows import ROW_STEP, Rows
from graphs.rowwise import LazyRows, rms_norm
from syclama.layers.decoder import Decoder
from syclama.layers.network import AttentionState
from syclama.layers.step import Step
from syclama.weights import Weights
from syclama.weights.derived import Derived, dequantized


class LatentAttention:
    def __init__(self, model: Decoder, index: int, rope: Rope, gain: float) -> None:
        """Scores are multiplied by `gain`, beside their usual scale."""
        weights, prefix, n_heads = model.weights, f"blk.{index}.", model.layer_size("attention.head_count", index)
        size, value = (
            model.count(f"attention.{s}_length_mla") or model.size(f"attention.{s}_length") for s in ("key", "value")
        )
        rank, plain = model.size("attention.kv_lora_rank"), size - rope.dims
        if plain <= 0 or any(each % ROW_STEP for each in (rank, plain, rope.dims, value)):
            raise weights.fault(
                f"its latent of {rank} and heads of {plain}+{rope.dims} and {value} must be multiples of {ROW_STEP}"
            )
        heads = weights.divisible_heads(n_heads, "heads")
        self._index, self._rope, self._plain, self._value, self._epsilon = index, rope, plain, value, model.epsilon
        self.state = AttentionState(heads.n_chosen, 1, rank + rope.dims, rank, scale=gain * size**-0.5, latent=True)
        q_rank = model.size("attention.q_lora_rank") if f"{prefix}attn_q_a.weight" in weights else 0
        self._q_norm = model.vector(index, "attn_q_a_norm", q_rank) if q_rank else None
        self._down = model.projection(
            index, model.n_embd, **{"attn_q_a": q_rank} if q_rank else {}, attn_kv_a_mqa=self.state.head_dim
        )
        self._q = model.projection(
            index, q_rank or model.n_embd, **{"attn_q_b" if q_rank else "attn_q": heads.times(size)}
        )
        self._latent_norm = model.norm(index, "attn_kv_a_norm", rank)
        self._keys, self._values = (
            weights.stack(each, heads) for each in _per_head(weights, prefix, n_heads, rank, plain, value)
        )
        self.out = model.projection(index, heads.times(value), attn_output=model.n_embd)

    def __call__(self, step: Step, x: LazyRows) -> Rows:
        n_heads, rank, turned = self.state.n_heads, self.state.head_dim_v, self._rope.dims
        *thin, kv = step.matmul(x, self._down)
        (q,) = step.matmul(rms_norm(thin[0], self._q_norm, self._epsilon) if self._q_norm else x, self._q)
        step.norm_gate_add(latent := kv.columns(0, rank), self._latent_norm, out=latent)
        routes, queries = step.route_to_all(q.count, n_heads), Rows.scratch(q.count, n_heads * self.state.head_dim)
        sources, targets = (
            q.split(n_heads).split_columns(self._plain, turned),
            queries.split(n_heads).split_columns(rank, turned),
        )
        step.matmul(sources[0], self._keys, targets[0], routes)
        step.norm_gate_add(sources[1], out=targets[1])
        attended = step.attention(self._index, queries, (kv, kv), self._rope, None)
        values = Rows.scratch(q.count, n_heads * self._value)
        step.matmul(attended.split(n_heads), self._values, values.split(n_heads), routes)
        return values


def _per_head(
    weights: Weights, prefix: str, n_heads: int, rank: int, plain: int, value: int
) -> tuple[TensorInfo, TensorInfo]:
    shapes = (n_heads, rank, plain), (n_heads, value, rank)
    if f"{prefix}attn_k_b.weight" in weights:
        weights.ignore(f"{prefix}attn_kv_b.weight")
        return weights.tensor(f"{prefix}attn_k_b.weight", shapes[0]), weights.tensor(
            f"{prefix}attn_v_b.weight", shapes[1]
        )
    # Older files have both in one tensor, whose blocks run the wrong way for the keys.
    both = weights.tensor(f"{prefix}attn_kv_b.weight", (n_heads * (plain + value), rank))
    return (
        Derived(both, shapes[0], lambda: dequantized(both).reshape(n_heads, -1, rank)[:, :plain].swapaxes(1, 2)),
        Derived(both, shapes[1], lambda: dequantized(both).reshape(n_heads, -1, rank)[:, plain:]),
    )
