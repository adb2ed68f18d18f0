"""Qwen3-VL's language model is Qwen 3, and differs only in what it does with an image's tokens.

Multimodal RoPE (M-RoPE) tells it their rows and columns. With deepstack, features from the middle of the encoder are
added to them after each of the first few layers.
"""

from syclama.layers import Attention, Decoder, FeedForward, Layer, MoE, read_mrope


class Qwen3VL(Decoder):
    """The `qwen3vl` and `qwen3vlmoe` architectures."""

    def setup(self) -> None:
        self.rope = read_mrope(self, default_sections=(24, 20, 20))
        self.n_deepstack_layers = self.hparams.size_or_zero("n_deepstack_layers")
        if self.n_deepstack_layers >= self.n_layers:  # The last layer gives only the rows that need logits.
            raise self.weights.error(f"n_deepstack_layers must be less than its {self.n_layers} layers")

    def make_layer(self, layer: int) -> Layer:
        attention = Attention(self, layer, rope=self.rope, qk_norm=True)
        ffn = MoE(self, layer) if self.architecture == "qwen3vlmoe" else FeedForward(self, layer)
        return self.transformer_block(layer, attention, ffn)
