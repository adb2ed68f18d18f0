"""SmolLM3 is Llama without RoPE in every fourth layer, which its authors call NoPE."""

from syclama.layers import Attention, Decoder, FeedForward, Layer, is_nth_layer, read_rope

# GGUF has no key for this, and llama.cpp hard-codes it too.
_NO_ROPE_EVERY = 4


class SmolLM3(Decoder):
    """The `smollm3` architecture."""

    def setup(self) -> None:
        self.rope = read_rope(self, interleaved=True)

    def make_layer(self, layer: int) -> Layer:
        rope = None if is_nth_layer(layer, _NO_ROPE_EVERY) else self.rope
        attention = Attention(self, layer, rope=rope)
        return self.transformer_block(layer, attention, FeedForward(self, layer))
