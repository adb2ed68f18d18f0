"""DeepSeek's multi-head latent attention (MLA), in its absorbed form.

The cache holds one row for each token, which all heads share: a latent of `kv_lora_rank` values, followed by the part
of the key that RoPE rotates. The whole row is the key, and its latent is the value. The heads' own keys and values are
never computed. Instead, a head's key matrix is applied to its query, and its value matrix to its output.
"""

import numpy as np

from gguf_io import TensorInfo
from graphs.rope import Rope
from graphs.rows import ROW_STEP, Rows
from graphs.rowwise import LazyRows
from syclama.layers.decoder import Decoder
from syclama.layers.network import AttentionState
from syclama.layers.step import Step
from syclama.weights import Weights
from syclama.weights.derived import DerivedTensor, dequantize


class LatentAttention:
    """One MLA layer. Each query head has `nope_dim` values without RoPE, followed by `rope.dims` values with it."""

    def __init__(self, model: Decoder, layer: int, rope: Rope, score_factor: float) -> None:
        """Declare the weights. Scores are multiplied by `score_factor` as well as by 1 / sqrt(head size)."""
        hparams = model.hparams
        weights = model.weights
        n_heads = model.layer_size("attention.head_count", layer)
        qk_dim = hparams.size_or_zero("attention.key_length_mla") or hparams.size("attention.key_length")
        v_dim = hparams.size_or_zero("attention.value_length_mla") or hparams.size("attention.value_length")
        kv_lora_rank = hparams.size("attention.kv_lora_rank")
        nope_dim = qk_dim - rope.dims
        if nope_dim <= 0 or any(size % ROW_STEP for size in (kv_lora_rank, nope_dim, rope.dims, v_dim)):
            raise weights.error(
                f"its latent has {kv_lora_rank} values, its key heads {nope_dim}+{rope.dims} and its value heads "
                f"{v_dim}; all of these must be positive multiples of {ROW_STEP}"
            )

        self._layer = layer
        self._rope = rope
        model.ropes[layer] = rope
        self._nope_dim = nope_dim
        self._v_dim = v_dim
        self._kv_lora_rank = kv_lora_rank
        heads = weights.shard.select_heads(n_heads, "heads")
        self.state = AttentionState(
            n_heads=heads.n_selected,
            n_kv_heads=1,
            head_dim=kv_lora_rank + rope.dims,
            head_dim_v=kv_lora_rank,
            scale=score_factor * qk_dim**-0.5,
            latent=True,
        )

        # The larger models compute Q through a low-rank bottleneck too.
        if model.has_tensor(layer, "attn_q_a"):
            q_lora_rank = hparams.size("attention.q_lora_rank")
            q_norm = model.norm(layer, "attn_q_a_norm", q_lora_rank)
            down_proj = model.projection(layer, model.n_embd, attn_q_a=q_lora_rank, attn_kv_a_mqa=self.state.head_dim)
            q_proj = model.projection(layer, q_lora_rank, attn_q_b=heads.times(qk_dim))
        else:
            q_norm = None
            down_proj = model.projection(layer, model.n_embd, attn_kv_a_mqa=self.state.head_dim)
            q_proj = model.projection(layer, model.n_embd, attn_q=heads.times(qk_dim))
        self._q_norm = q_norm
        self._down_proj = down_proj
        self._q_proj = q_proj
        self._latent_norm = model.norm(layer, "attn_kv_a_norm", kv_lora_rank)

        key_matrices, value_matrices = _head_matrices(weights, layer, n_heads, kv_lora_rank, nope_dim, v_dim)
        self._key_proj = weights.per_head_projection(key_matrices, heads)
        self._value_proj = weights.per_head_projection(value_matrices, heads)
        self.out_proj = model.projection(layer, heads.times(v_dim), attn_output=model.n_embd)

    def __call__(self, step: Step, x: LazyRows) -> Rows:
        """Map [tokens, n_embd] to [tokens, n_heads * v_dim]. The layer around this applies `out_proj`."""
        n_heads = self.state.n_heads
        *low_rank_q, kv = step.matmul(x, self._down_proj)
        q_input = self._q_norm(low_rank_q[0]) if self._q_norm else x
        (q,) = step.matmul(q_input, self._q_proj)
        latent = kv.columns(0, self._kv_lora_rank)
        step.norm(latent, self._latent_norm, out=latent)

        # Each head has its own matrix, so the heads run as the experts of an MoE matmul, with fixed routes.
        head_routes = step.route_to_all(q.count, n_heads)
        # Absorb each head's key matrix into its query. `split` views [tokens, heads * size] as [tokens * heads, size].
        absorbed_q = Rows.scratch(q.count, n_heads * self.state.head_dim)
        q_nope, q_rope = q.split(n_heads).split_columns(self._nope_dim, self._rope.dims)
        absorbed_nope, absorbed_rope = absorbed_q.split(n_heads).split_columns(self._kv_lora_rank, self._rope.dims)
        step.matmul(q_nope, self._key_proj, absorbed_nope, head_routes)
        step.copy(q_rope, out=absorbed_rope)

        latent_output = step.attention(self._layer, absorbed_q, (kv, kv), self._rope, None)
        output = Rows.scratch(q.count, n_heads * self._v_dim)
        step.matmul(latent_output.split(n_heads), self._value_proj, output.split(n_heads), head_routes)
        return output


def _head_matrices(
    weights: Weights, layer: int, n_heads: int, kv_lora_rank: int, nope_dim: int, v_dim: int
) -> tuple[TensorInfo, TensorInfo]:
    """Return the stacked key matrices of all heads, and their stacked value matrices."""
    prefix = f"blk.{layer}."
    key_shape = (n_heads, kv_lora_rank, nope_dim)
    value_shape = (n_heads, v_dim, kv_lora_rank)
    if f"{prefix}attn_k_b.weight" in weights:
        weights.ignore(f"{prefix}attn_kv_b.weight")
        keys = weights.tensor(f"{prefix}attn_k_b.weight", key_shape)
        values = weights.tensor(f"{prefix}attn_v_b.weight", value_shape)
        return keys, values

    # Older files have both in one tensor. The keys must be transposed, which quantized blocks do not allow.
    fused = weights.tensor(f"{prefix}attn_kv_b.weight", (n_heads * (nope_dim + v_dim), kv_lora_rank))

    def by_head() -> np.ndarray:
        return dequantize(fused).reshape(n_heads, nope_dim + v_dim, kv_lora_rank)

    keys = DerivedTensor(fused, key_shape, lambda: by_head()[:, :nope_dim].swapaxes(1, 2))
    values = DerivedTensor(fused, value_shape, lambda: by_head()[:, nope_dim:])
    return keys, values
