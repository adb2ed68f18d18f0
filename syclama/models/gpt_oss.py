"""gpt-oss has pre-norm blocks of attention and a mixture of experts, and biases on every projection.

Attention has sinks, and a sliding window in every other layer. The experts use a clamped SwiGLU.
"""

from syclama.layers import Activation, Attention, Decoder, Layer, MoE, read_rope


class GptOss(Decoder):
    """The `gpt-oss` architecture."""

    def setup(self) -> None:
        self.rope = read_rope(self, truncate_yarn=False)

    def make_layer(self, layer: int) -> Layer:
        window = self.sliding_window(layer, full_attention_every=2)
        attention = Attention(self, layer, rope=self.rope, window=window, sinks=True)
        ffn = MoE(self, layer, Activation.CLAMPED_SWIGLU)
        return self.transformer_block(layer, attention, ffn, ffn_norm="post_attention_norm")
