"""The layers of a vision transformer (ViT), which the kinds of encoder share."""

from collections.abc import Sequence
from enum import Enum

import numpy as np

from graphs.norm import Norm
from graphs.patches import PatchRope
from graphs.rows import Rows
from graphs.rowwise import LazyRows, RowFunction, gated
from syclama.vision.encoder import ImageEncoder, Linear
from syclama.vision.step import EncoderStep, PatchAttention
from syclama.weights import Selection
from syclama.weights.derived import DerivedTensor, dequantize

_CHANNELS = 3
# A feed-forward network takes this many rows at a time, which bounds the memory of its wide hidden layer.
_MAX_FFN_ROWS = 4096


class Gelu(Enum):
    """GELU's two forms. `transformers` calls them gelu_pytorch_tanh and gelu."""

    TANH = "tanh"
    ERF = "erf"


def patch_embedding(encoder: ImageEncoder, names: Sequence[str] = ("v.patch_embd.weight",)) -> Linear:
    """Declare the convolution over patches as a matmul of `step.patches()`, with its bias if the file has one.

    The weights in `names` are added up. An encoder for video has one for each frame, and an image is in all frames.
    """
    weights = encoder.weights
    size = encoder.patch_size
    tensors = [weights.tensor(name, (encoder.n_embd, _CHANNELS, size, size)) for name in names]
    shape = (encoder.n_embd, _CHANNELS * size * size)
    matrix = DerivedTensor(tensors[0], shape, lambda: np.sum([dequantize(tensor) for tensor in tensors], axis=0))
    return Linear(weights.projection_from(matrix, bias_name="v.patch_embd.bias"))


def read_attention(
    encoder: ImageEncoder, *, scale: float | None = None, rope_base: float = 0.0, columns_first: bool = False
) -> PatchAttention:
    """Read the heads' sizes. With a `rope_base`, half of a head's pairs turn by a patch's row, half by its column."""
    n_heads = encoder.hparams.size("attention.head_count")
    n_kv_heads = encoder.hparams.size("attention.head_count_kv", n_heads)
    head_dim = encoder.hparams.size("attention.head_dim", encoder.n_embd // n_heads)
    if n_heads % n_kv_heads:
        raise encoder.weights.error(f"its {n_heads} heads do not divide among {n_kv_heads} KV heads")
    rope = None
    if rope_base:
        if head_dim % 4:
            raise encoder.weights.error(f"2-D RoPE needs a head size divisible by 4, and this one's is {head_dim}")
        n_frequencies = head_dim // 4
        frequencies = rope_base ** -(np.arange(n_frequencies) / n_frequencies)
        rope = PatchRope(encoder.weights.constant(frequencies), head_dim, columns_first)
    return PatchAttention(n_heads, n_kv_heads, head_dim, scale, rope)


class MLP:
    """down(gelu(up(x))), or with a gate, down(gelu(gate(x)) * up(x)). A gate's GELU always has the form with tanh."""

    def __init__(
        self, encoder: ImageEncoder, prefix: str, up: str, down: str, n_inputs: int, gelu: Gelu, gate: str | None = None
    ) -> None:
        """`up`, `down` and `gate` name tensors after `prefix`. Their shapes give the other widths."""
        n_hidden = encoder.n_outputs(prefix + up)
        self.width = encoder.n_outputs(prefix + down)
        self._up = encoder.linear(prefix, n_inputs, dict.fromkeys([gate, up] if gate else [up], n_hidden))
        self._down = encoder.linear(prefix, n_hidden, {down: self.width})
        # GELU with tanh is GEGLU with a row of ones, which all tokens share, as its second input.
        self._ones = encoder.weights.constant(np.ones(n_hidden)) if gelu == Gelu.TANH and not gate else None

    def __call__(self, step: EncoderStep, x: Rows, onto: Rows | None = None) -> Rows:
        """Return the result, or add it to `onto` in place."""
        hidden = self._up(step, x)
        if self._ones:
            activated = LazyRows(hidden[0], RowFunction.GEGLU, self._ones)
        else:
            activated = gated(RowFunction.GEGLU if len(hidden) == 2 else RowFunction.GELU, *hidden)
        (result,) = self._down(step, activated, onto)
        return result


class ViTBlock:
    """A block with a norm before attention and one before the feed-forward network.

    The file's tensors say the rest: a fused QKV, biases, norms on Q and K, a gate, and norms after the two halves.
    """

    def __init__(
        self,
        encoder: ImageEncoder,
        layer: int,
        *,
        rms_norms: bool = False,
        v_norm: bool = False,
        rope_in_halves: bool = False,
    ) -> None:
        """Declare `v.blk.<layer>`. `encoder.attention` must be set.

        Args:
            rms_norms: The norms are RMS norms, and not layer norms.
            v_norm: Each head of V passes through an RMS norm with no weight.
            rope_in_halves: RoPE's pairs lie a quarter of a head apart, within each half, and not half a head apart.
        """
        assert encoder.attention
        n_heads, n_kv_heads, head_dim, *_ = encoder.attention
        weights = encoder.weights
        prefix = f"v.blk.{layer}."
        n_embd = encoder.n_embd
        self._head_dim = head_dim

        def optional_norm(name: str, size: int | Selection) -> Norm | None:
            return encoder.rms_norm(prefix + name, size) if f"{prefix}{name}.weight" in weights else None

        declare_norm = encoder.rms_norm if rms_norms else encoder.layer_norm
        self._attention_norm = declare_norm(prefix + "ln1", n_embd)
        outputs = {
            "attn_q": _rows_of_heads(n_heads, head_dim, rope_in_halves),
            "attn_k": _rows_of_heads(n_kv_heads, head_dim, rope_in_halves),
            "attn_v": Selection.of(n_kv_heads * head_dim),
        }
        self._qkv = encoder.linear(prefix, n_embd, outputs)
        self._q_norm = optional_norm("attn_q_norm", _rows_of_heads(1, head_dim, rope_in_halves))
        self._k_norm = optional_norm("attn_k_norm", _rows_of_heads(1, head_dim, rope_in_halves))
        self._v_norm = Norm(None, encoder.epsilon) if v_norm else None
        self._out = encoder.linear(prefix, n_heads * head_dim, {"attn_out": n_embd})
        self._post_attention_norm = optional_norm("attn_post_norm", n_embd)

        self._ffn_norm = declare_norm(prefix + "ln2", n_embd)
        up, down = "ffn_up", "ffn_down"
        if encoder.n_outputs(prefix + down) != n_embd:  # Older converters swapped the two names.
            up, down = down, up
        gate = "ffn_gate" if f"{prefix}ffn_gate.weight" in weights else None
        self._ffn = MLP(encoder, prefix, up, down, n_embd, Gelu.TANH, gate)
        if self._ffn.width != n_embd:
            raise weights.error(f"the feed-forward network of {prefix}* gives {self._ffn.width} values, not {n_embd}")
        self._post_ffn_norm = optional_norm("ffn_post_norm", n_embd)

    def __call__(self, step: EncoderStep, x: Rows) -> None:
        """Update the residual stream, [patches, n_embd], in place."""
        projected = self._qkv(step, step.norm(x, self._attention_norm))
        q, k, v = (
            step.norm(rows, norm, head_dim=self._head_dim) if norm else rows
            for rows, norm in zip(projected, (self._q_norm, self._k_norm, self._v_norm), strict=True)
        )
        attended = step.attention(q, k, v)
        if self._post_attention_norm:
            step.norm(self._out(step, attended)[0], self._post_attention_norm, onto=x)
        else:
            self._out(step, attended, onto=x)
        for first in range(0, x.count, _MAX_FFN_ROWS):
            self._feed_forward(step, x.part(first, min(_MAX_FFN_ROWS, x.count - first)))

    def _feed_forward(self, step: EncoderStep, x: Rows) -> None:
        normalized = step.norm(x, self._ffn_norm)
        if self._post_ffn_norm:
            step.norm(self._ffn(step, normalized), self._post_ffn_norm, onto=x)
        else:
            self._ffn(step, normalized, onto=x)


def _rows_of_heads(n_heads: int, head_dim: int, rope_in_halves: bool) -> Selection:
    """Select the rows of Q or K. Swapping each head's middle quarters puts RoPE's pairs half a head apart."""
    if not rope_in_halves:
        return Selection.of(n_heads * head_dim)
    quarters = [range(first, first + 1) for head in range(n_heads) for first in (4 * head + i for i in (0, 2, 1, 3))]
    return Selection(4 * n_heads, tuple(quarters)).times(head_dim // 4)
