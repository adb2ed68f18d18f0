"""The gated delta-net, the linear attention of Qwen3-Next and Qwen 3.5."""

import numpy as np

from graphs.norm import Gating, RowSlices
from graphs.recurrent import DeltaWeights
from graphs.rows import Rows
from graphs.rowwise import LazyRows
from syclama.layers.decoder import Decoder
from syclama.layers.recurrent import read_recurrent_shape, shard_heads
from syclama.layers.step import Step
from syclama.weights import OutputRows, Selection


class DeltaNet:
    """One delta-net layer, with a state of fixed size in place of a KV cache.

    One projection gives Q, K and V, an output gate, and two numbers for each head: beta, how strongly a token writes
    to the state, and alpha, how fast the state decays. Q, K and V pass through a short convolution and the delta rule.
    The result is normalized and gated. A `Selection` names the rows of a tensor that this rank loads.
    """

    def __init__(
        self, model: Decoder, layer: int, adjacent_value_heads: bool = False, output_gate: Gating = Gating.SILU
    ) -> None:
        """Declare the weights. The flag says that the file keeps each key head's value heads side by side."""
        self._layer = layer
        self._output_gate = output_gate
        weights = model.weights
        prefix = f"blk.{layer}."
        shape = read_recurrent_shape(model, adjacent_value_heads)
        key_heads, value_heads, self.state = shard_heads(model, shape)
        keys = key_heads.times(shape.key_size)
        values = value_heads.times(shape.value_size)
        qkv = Selection.concatenate([keys, keys, values])

        outputs: dict[str, OutputRows]
        values_per_key = shape.value_heads // shape.key_heads
        # A file may fuse Q, K, V and the gate into `ssm_in`, and beta and alpha into `ssm_ba`.
        if model.has_tensor(layer, "ssm_in"):
            value_width = values_per_key * shape.value_size
            outputs = {"ssm_in": _deinterleave(key_heads, [shape.key_size, shape.key_size, value_width, value_width])}
        else:
            outputs = {"attn_qkv": qkv, "attn_gate": values}
        if model.has_tensor(layer, "ssm_ba"):
            outputs["ssm_ba"] = _deinterleave(key_heads, [values_per_key, values_per_key])
        else:
            outputs["ssm_beta"] = value_heads
            outputs["ssm_alpha"] = value_heads
        self._in_proj = model.projection(layer, model.n_embd, **outputs)

        conv = weights.vector(f"{prefix}ssm_conv1d.weight", qkv, shape.taps, transform=np.transpose)
        log_decay = weights.vector(f"{prefix}ssm_a", value_heads)
        # Ollama's files leave ".bias" out of this name.
        dt_name = f"{prefix}ssm_dt" if f"{prefix}ssm_dt" in weights else f"{prefix}ssm_dt.bias"
        self._scan_weights = DeltaWeights(conv, log_decay, weights.vector(dt_name, value_heads))
        model.scan_weights[layer] = self._scan_weights
        self._norm = model.norm(layer, "ssm_norm", shape.value_size)
        self.out_proj = model.projection(layer, values, ssm_out=model.n_embd)

    def __call__(self, step: Step, x: LazyRows) -> Rows:
        """Map [tokens, n_embd] to [tokens, value heads * value size]. The layer around this applies `out_proj`."""
        shape = self.state
        projected = step.matmul(x, self._in_proj)
        # The fused tensors `ssm_in` and `ssm_ba` each give two results in one.
        if projected[0].width > shape.channels:
            projected[:1] = projected[0].split_columns(shape.channels, shape.values)
        if len(projected) == 3:
            projected[2:] = projected[2].split_columns(shape.value_heads, shape.value_heads)
        qkv, gates, betas, alphas = projected

        output = step.delta_rule(self._layer, self._scan_weights, qkv, betas, alphas)
        heads = RowSlices.of(output, shape.value_size)
        return step.gate(heads, self._output_gate, RowSlices.of(gates, shape.value_size), self._norm)


def _deinterleave(key_heads: Selection, part_sizes: list[int]) -> Selection:
    """Select the rows of one of Qwen3-Next's fused tensors, part by part.

    The file holds all parts of one key head (Q, K, V and gate, say), and then those of the next. The selection has the
    first part of every head, then the second part of every head, and so on.
    """
    rows_per_head = sum(part_sizes)
    ranges = []
    part_start = 0
    for size in part_sizes:
        for head in key_heads.indices():
            start = head * rows_per_head + part_start
            ranges.append(range(start, start + size))
        part_start += size
    return Selection(key_heads.total * rows_per_head, tuple(ranges))
