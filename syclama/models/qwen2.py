"""Qwen 2 and 2.5 have Llama's pre-norm blocks of attention and SwiGLU.

Q, K and V have biases, which a projection picks up from the file by itself. RoPE pairs values that are half a head
apart (NeoX style), which is `read_rope`'s default.
"""

from syclama.layers import Attention, Decoder, FeedForward, Layer, read_rope


class Qwen2(Decoder):
    """The `qwen2` architecture."""

    def setup(self) -> None:
        self.rope = read_rope(self)

    def make_layer(self, layer: int) -> Layer:
        attention = Attention(self, layer, rope=self.rope)
        return self.transformer_block(layer, attention, FeedForward(self, layer))
