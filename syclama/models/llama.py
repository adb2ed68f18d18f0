"""Llama, Mistral and Mixtral.

x = x + attention(rms_norm(x))    # grouped-query attention with RoPE
x = x + ffn(rms_norm(x))          # SwiGLU, or in Mixtral a mixture of SwiGLU experts
"""

from syclama.layers import Attention, Decoder, FeedForward, Layer, MoE, read_rope


class Llama(Decoder):
    """The `llama` architecture. `Decoder` adds the embeddings, the final norm and the output layer."""

    def setup(self) -> None:
        # GGUF permutes the rows of Llama's Q and K, so that RoPE rotates neighbouring values.
        self.rope = read_rope(self, interleaved=True)

    def make_layer(self, layer: int) -> Layer:
        window = self.hparams.size_or_zero("attention.sliding_window") or None
        attention = Attention(self, layer, rope=self.rope, window=window)
        is_moe = self.hparams.size_or_zero("expert_count") > 0
        ffn = MoE(self, layer) if is_moe else FeedForward(self, layer)
        return self.transformer_block(layer, attention, ffn)
