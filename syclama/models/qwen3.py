"""Qwen 3 has Llama's pre-norm blocks, with an RMS norm on each head of Q and K. It is dense or a mixture of experts."""

from syclama.layers import Attention, Decoder, FeedForward, Layer, MoE, read_rope


class Qwen3(Decoder):
    """The `qwen3` and `qwen3moe` architectures."""

    def setup(self) -> None:
        self.rope = read_rope(self)

    def make_layer(self, layer: int) -> Layer:
        attention = Attention(self, layer, rope=self.rope, qk_norm=True)
        ffn = MoE(self, layer) if self.architecture == "qwen3moe" else FeedForward(self, layer)
        return self.transformer_block(layer, attention, ffn)
