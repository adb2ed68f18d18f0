"""Grouped-query attention. Under tensor parallelism, each rank holds some of the KV heads and their query heads.

A `Selection` names the heads that this rank loads, and `times(size)` turns it into their rows of a weight matrix.
"""

from typing import NamedTuple

from graphs.norm import Gating, Norm, RowSlices
from graphs.rope import Rope
from graphs.rows import Rows
from graphs.rowwise import LazyRows
from syclama.layers.decoder import Decoder
from syclama.layers.indexer import Indexer, read_indexer_shape
from syclama.layers.network import AttentionState
from syclama.layers.step import Step
from syclama.weights import Selection


class SharedKV(NamedTuple):
    """An earlier layer whose KV cache another layer reads."""

    layer: int
    n_kv_heads: int


def read_head_dim(model: Decoder, key: str = "key_length") -> int:
    """Return the size of a head of K, or of V for "value_length". The default is n_embd / n_heads."""
    n_heads = model.layer_size("attention.head_count", model.n_layers - 1)
    return model.hparams.size(f"attention.{key}", model.n_embd // n_heads)


class Attention:
    """Projects Q, K and V, and attends. The layer around it applies `out_proj` to the result."""

    def __init__(
        self,
        model: Decoder,
        layer: int,
        *,
        rope: Rope | None,
        window: int | None = None,
        scale: float | None = None,
        softcap: float = 0.0,
        sinks: bool = False,
        causal: bool = True,
        two_way_spans: bool = False,
        qk_norm: bool = False,
        v_norm: bool = False,
        output_gate: bool = False,
        head_dim: int | None = None,
        shared_kv: SharedKV | None = None,
        indexed: bool = False,
    ) -> None:
        """Declare the layer's weights. Sizes come from the file's metadata, and biases are used if the file has them.

        Args:
            rope: The rotary embedding, or None for a layer with no position embedding (NoPE).
            window: The length of the sliding window, or None for full attention.
            scale: The factor on the scores. The default is the file's `attention.scale`, or 1 / sqrt(head_dim).
            softcap: If this is not 0, scores become softcap * tanh(score / softcap).
            sinks: Each head has a learned logit that joins the softmax and has no value.
            causal: If this is False, every token sees the whole sequence.
            two_way_spans: The tokens of a two-way span see all its later ones. The window hides only earlier keys.
            qk_norm: Each head of Q and K passes through an RMS norm before RoPE.
            v_norm: Each head of V passes through an RMS norm with no weight. V may then share K's projection.
            output_gate: In Q's projection, each head is followed by a sigmoid gate for that head's output.
            head_dim: The size of all heads, if it is not the file's.
            shared_kv: The layer computes no K or V, and reads this other layer's cache.
            indexed: An indexer chooses what each query sees, if the file gives the layer a compression ratio.
        """
        self._layer = layer
        self._rope = rope
        model.ropes[layer] = rope
        self._has_output_gate = output_gate

        n_heads, n_kv_heads = _read_head_counts(model, layer)
        # This counts the KV heads of all ranks, whereas `state` counts this rank's.
        self.n_kv_heads = shared_kv.n_kv_heads if shared_kv else n_kv_heads
        kv_heads = model.weights.shard.select_heads(self.n_kv_heads, "KV heads")
        heads = model.weights.shard.select_heads(n_heads, "heads")
        self.state = state = AttentionState(
            n_heads=heads.n_selected,
            n_kv_heads=kv_heads.n_selected,
            head_dim=head_dim or read_head_dim(model),
            head_dim_v=head_dim or read_head_dim(model, "value_length"),
            window=window,
            scale=scale or model.hparams.number("attention.scale", 0.0) or None,
            softcap=softcap,
            sinks=sinks,
            kv_source_layer=shared_kv.layer if shared_kv else None,
            causal=causal,
            two_way_spans=two_way_spans,
            indexer=read_indexer_shape(model, layer, rope) if indexed and rope else None,
        )
        smallest_head = min(state.head_dim, (state.indexer or state).head_dim)
        if rope and rope.dims > smallest_head:
            raise model.weights.error(f"RoPE cannot rotate {rope.dims} of a head's {smallest_head} values")

        self._q_stride = 2 * state.head_dim if output_gate else state.head_dim
        outputs: dict[str, Selection] = {"attn_q": heads.times(self._q_stride)}
        if shared_kv:
            model.weights.ignore(*(f"blk.{layer}.{name}." for name in ("attn_k", "attn_v", "attn_k_norm")))
        else:
            outputs["attn_k"] = kv_heads.times(state.head_dim)
            file_has_v = model.has_tensor(layer, "attn_v") or model.has_tensor(layer, "attn_qkv")
            if file_has_v or not v_norm:
                outputs["attn_v"] = kv_heads.times(state.head_dim_v)
        self._qkv_proj = model.projection(layer, model.n_embd, **outputs)
        self._q_norm = model.norm(layer, "attn_q_norm", state.head_dim) if qk_norm else None
        self._k_norm = model.norm(layer, "attn_k_norm", state.head_dim) if qk_norm and not shared_kv else None
        self._v_norm = Norm(None, model.epsilon) if v_norm else None
        self._indexer = Indexer(model, layer, state.indexer) if state.indexer else None
        self._sinks = model.vector(layer, "attn_sinks", heads) if sinks else None
        model.sinks[layer] = self._sinks
        self.out_proj = model.projection(layer, heads.times(state.head_dim_v), attn_output=model.n_embd)

    def __call__(self, step: Step, x: LazyRows) -> Rows:
        """Map [tokens, n_embd] to [tokens, n_heads * head_dim_v]."""
        n_heads = self.state.n_heads
        head_dim = self.state.head_dim
        projected_q, *projected_kv = step.matmul(x, self._qkv_proj)

        q = projected_q
        if self._q_norm or self._has_output_gate:
            # The copy also leaves out the gates that lie between the heads.
            q = step.copy(RowSlices(projected_q, n_heads, head_dim, self._q_stride), self._q_norm)
        kv = self._normalize_kv(step, projected_kv) if projected_kv else None
        if self._indexer:
            assert kv and self._rope
            output = step.indexed_attention(self._layer, q, kv, self._rope, self._indexer(step, x))
        else:
            output = step.attention(self._layer, q, kv, self._rope, self._sinks)

        if self._has_output_gate:
            from_first_gate = projected_q.columns(head_dim, projected_q.width - head_dim)
            gates = RowSlices(from_first_gate, n_heads, head_dim, self._q_stride)
            step.gate(RowSlices.of(output, head_dim), Gating.SIGMOID, gates)
        return output

    def _normalize_kv(self, step: Step, projected: list[Rows]) -> tuple[Rows, Rows]:
        """Return K and V. `projected` holds both, or only one matrix if V shares K's projection."""
        k = projected[0]
        v = projected[-1]
        if self._k_norm:
            k = step.norm(k, self._k_norm, head_dim=self.state.head_dim)
        if self._v_norm:
            v = step.norm(v, self._v_norm, head_dim=self.state.head_dim_v)
        return k, v


def _read_head_counts(model: Decoder, layer: int) -> tuple[int, int]:
    """Return the numbers of query heads and of KV heads."""
    n_heads = model.layer_size("attention.head_count", layer)
    n_kv_heads = model.layer_size("attention.head_count_kv", layer, n_heads)
    if n_heads % n_kv_heads:
        raise model.weights.error(f"its {n_heads} heads do not divide among {n_kv_heads} KV heads")
    return n_heads, n_kv_heads
