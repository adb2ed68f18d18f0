"""The dense feed-forward network: down(activation(gate(x)) * up(x)), or down(activation(up(x))) if it has no gate."""

from graphs.rows import Rows
from graphs.rowwise import LazyRows, RowFunction, gated
from syclama.layers.decoder import Decoder
from syclama.layers.step import Step
from syclama.weights import OutputRows, Projection

Activation = RowFunction


def activate(activation: Activation, gate: Rows, up: Rows | None = None) -> LazyRows:
    """Return activation(gate) * up, or just the activation if it is not gated. The next matmul computes it."""
    return gated(activation, gate, up)


class FeedForwardWeights:
    """The gate, up and down matrices of a dense network, or of all of a layer's experts.

    Tensor parallelism splits the hidden dimension among the ranks, in whole quantization blocks of the down matrix.
    """

    def __init__(
        self, model: Decoder, layer: int, activation: Activation, suffix: str = "", n_experts: int = 0, width: int = 0
    ) -> None:
        """Declare `ffn_gate<suffix>` and so on. `width` is that of the input and output, if it is not n_embd."""
        self.width = width or model.n_embd
        gate = f"ffn_gate{suffix}"
        up = f"ffn_up{suffix}"
        down = f"ffn_down{suffix}"

        weights = model.weights
        # `feed_forward_length` is the dense network's size. An expert's is read from its down matrix.
        if suffix:
            n_ff = weights.tensor(f"blk.{layer}.{down}.weight").shape[-1]
        else:
            n_ff = model.layer_size("feed_forward_length", layer)
        block_size = weights.column_block_size(f"blk.{layer}.{down}")
        hidden = weights.shard.select_columns(n_ff, block_size, layer, "feed-forward columns")

        outputs: dict[str, OutputRows]
        if model.has_fused_gate_up:
            # `ffn_up` holds the gate's rows and then its own, so it gives two outputs.
            outputs = {up: [hidden, hidden]}
        elif activation.has_gate:
            outputs = {gate: hidden, up: hidden}
        else:
            outputs = {up: hidden}
        self.gate_up = model.projection(layer, self.width, n_experts, **outputs)
        self.down = model.projection(layer, hidden, n_experts, **{down: self.width})


class FeedForward(FeedForwardWeights):
    """A dense feed-forward network, by default SwiGLU. With the suffix "_shexp", it is a shared expert."""

    def __init__(
        self, model: Decoder, layer: int, activation: Activation = Activation.SWIGLU, suffix: str = ""
    ) -> None:
        super().__init__(model, layer, activation, suffix)
        self._activation = activation
        self.number = model.add_feed_forward(self)

    @property
    def projections(self) -> list[Projection]:
        return [self.gate_up, self.down]

    def hidden(self, step: Step, x: LazyRows) -> LazyRows:
        """Return the input of the down matrix."""
        return activate(self._activation, *step.matmul(x, self.gate_up))

    def __call__(self, step: Step, x: LazyRows, onto: Rows | None = None) -> Rows:
        """Return the output, [tokens, n_embd]. If `onto` is given, the output is added to it in place."""
        return step.feed_forward(self, x, onto)

    def compute(self, step: Step, x: LazyRows, onto: Rows | None) -> Rows:
        return step.project(self.hidden(step, x), self.down, onto)
