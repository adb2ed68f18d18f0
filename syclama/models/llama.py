"""Llama: pre-norm layers of grouped-query attention with RoPE, and a SwiGLU feed-forward block."""

from dataclasses import dataclass

import numpy as np

from graphs.matmul import Matrix
from graphs.rope import Rope
from graphs.rows import Rows
from graphs.rowwise import rms_norm, swiglu
from sycl_backend import Buffer
from syclama.runtime.forward import Forward
from syclama.runtime.network import AttentionState, Network
from syclama.runtime.weights import Weights


@dataclass(frozen=True)
class Layer:
    attention_norm: Buffer
    qkv: Matrix
    attention_out: Matrix
    ffn_norm: Buffer
    gate_up: Matrix
    down: Matrix


class Llama(Network):
    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self.width, self.n_ctx_train = self.size("embedding_length"), self.size("context_length")
        self.n_vocab = weights.tensor("token_embd.weight").shape[0]
        self.epsilon = self.real("attention.layer_norm_rms_epsilon")
        state = self._attention_state()
        self.embeddings = weights.matrix(self.width, {"token_embd.weight": self.n_vocab})
        self.layers = [self._layer(f"blk.{index}.", state) for index in range(self.size("block_count"))]
        self.states = [state] * len(self.layers)
        self.rope = self._rope(state.head_dim)
        self.output_norm = weights.vector("output_norm.weight", self.width)
        tied = "output.weight" not in weights.file.tensors
        self.output = self.embeddings if tied else weights.matrix(self.width, {"output.weight": self.n_vocab})

    def _attention_state(self) -> AttentionState:
        n_heads = self.size("attention.head_count")
        n_kv_heads = self.size("attention.head_count_kv", n_heads)
        if n_heads % n_kv_heads:
            raise self.weights.fault(f"its {n_heads} heads do not divide among {n_kv_heads} KV heads")
        head_dim, head_dim_v = (
            self.size(f"attention.{side}_length", self.width // n_heads) for side in ("key", "value")
        )
        return AttentionState(n_heads, n_kv_heads, head_dim, head_dim_v)

    def _layer(self, prefix: str, state: AttentionState) -> Layer:
        def matrix(columns: int, **rows: int) -> Matrix:
            return self.weights.matrix(columns, {f"{prefix}{name}.weight": count for name, count in rows.items()})

        width, ffn_width = self.width, self.size("feed_forward_length")
        q_width, k_width = state.n_heads * state.head_dim, state.n_kv_heads * state.head_dim
        return Layer(
            attention_norm=self.weights.vector(f"{prefix}attn_norm.weight", width),
            qkv=matrix(width, attn_q=q_width, attn_k=k_width, attn_v=state.n_kv_heads * state.head_dim_v),
            attention_out=matrix(state.n_heads * state.head_dim_v, attn_output=width),
            ffn_norm=self.weights.vector(f"{prefix}ffn_norm.weight", width),
            gate_up=matrix(width, ffn_gate=ffn_width, ffn_up=ffn_width),
            down=matrix(ffn_width, ffn_down=width),
        )

    def _rope(self, head_dim: int) -> Rope:
        file, dims, base = (
            self.weights.file,
            self.size("rope.dimension_count", head_dim),
            self.real("rope.freq_base", 1e4),
        )
        if dims % 2 or dims > head_dim or not base:
            raise self.weights.fault(f"RoPE cannot turn {dims} of a head's {head_dim} values with the base {base}")
        scaling = file.get("llama.rope.scaling.type", str, "linear")
        if scaling not in ("none", "linear"):
            raise self.weights.fault(f"the RoPE scaling {scaling!r} is not supported; supported are none and linear")
        frequencies = 1 / np.float32(base) ** (np.arange(0, dims, 2, dtype=np.float32) / dims)
        if scaling == "linear":
            frequencies /= self.real("rope.scaling.factor", self.real("rope.scale_linear", 0.0)) or 1.0
        if "rope_freqs.weight" in file.tensors:
            frequencies /= self.weights.values("rope_freqs.weight", dims // 2)
        return Rope(self.weights.constant(frequencies), dims, interleaved=True)

    def hidden(self, step: Forward) -> None:
        x, rope = step.embed(self.embeddings), step.rope(self.rope)
        for index, layer in enumerate(self.layers):
            q, k, v = step.matmul(rms_norm(x, layer.attention_norm, self.epsilon), layer.qkv)
            attended = step.attention(index, q, k, v, rope)
            if layer is self.layers[-1]:
                x, attended = step.wanted(x, final=True), step.wanted(attended)
            step.add_matmul(x, attended, layer.attention_out)
            gate, up = step.matmul(rms_norm(x, layer.ffn_norm, self.epsilon), layer.gate_up)
            step.add_matmul(x, swiglu(gate, up), layer.down)

    def logits(self, step: Forward, hidden: Rows, out: Rows) -> None:
        step.matmul(rms_norm(hidden, self.output_norm, self.epsilon), self.output, out)
