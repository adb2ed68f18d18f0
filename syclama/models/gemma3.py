"""Gemma 3 has Gemma 2's blocks, with a norm before and after both attention and the GeGLU network.

An RMS norm on each head of Q and K replaces the soft cap on the scores. Five layers in six have a sliding window, and
those have a RoPE of their own. In every layer, an image's tokens see each other both ways.
"""

from syclama.layers import Activation, Attention, FeedForward, Layer, read_sliding_window_rope
from syclama.models.gemma2 import Gemma2


class Gemma3(Gemma2):
    """The `gemma3` architecture."""

    n_layers_of_27b = 62  # The 27B model scales its scores differently, and its depth identifies it.

    def setup(self) -> None:
        super().setup()
        self.sliding_window_rope = read_sliding_window_rope(self)

    def make_layer(self, layer: int) -> Layer:
        window = self.sliding_window(layer, full_attention_every=6)
        rope = self.sliding_window_rope if window else self.rope
        attention = Attention(
            self, layer, rope=rope, window=window, scale=self.attention_scale(), qk_norm=True, two_way_spans=True
        )
        return self.gemma_block(layer, attention, FeedForward(self, layer, Activation.GEGLU))
