"""Phi 3, 3.5 and 4 have Llama's pre-norm blocks of attention and SwiGLU.

The files fuse Q, K and V into one tensor, and the gate and up matrices into another. A long context uses a second set
of RoPE frequencies (LongRoPE), which `read_rope` finds in the file.
"""

from syclama.layers import Attention, Decoder, FeedForward, Layer, read_rope


class Phi3(Decoder):
    """The `phi3` architecture."""

    has_fused_gate_up = True

    def setup(self) -> None:
        self.rope = read_rope(self)

    def make_layer(self, layer: int) -> Layer:
        # A window that covers the whole training context is the same as none.
        window = self.hparams.size_or_zero("attention.sliding_window")
        has_window = 0 < window < self.n_ctx_train
        attention = Attention(self, layer, rope=self.rope, window=window if has_window else None)
        return self.transformer_block(layer, attention, FeedForward(self, layer))
