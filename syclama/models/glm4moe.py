"""GLM 4.5 to 4.7 have pre-norm blocks, with RoPE over half of each head.

The first few layers are dense. The others are mixtures of experts, with a sigmoid router and a shared expert.
"""

from syclama.layers import Attention, Decoder, FeedForward, Layer, MoE, read_rope, read_router


class Glm4Moe(Decoder):
    """The `glm4moe` architecture."""

    supports_mtp = True

    def setup(self) -> None:
        self.rope = read_rope(self)

    def make_layer(self, layer: int) -> Layer:
        attention = Attention(self, layer, rope=self.rope, qk_norm=self.has_tensor(layer, "attn_q_norm"))
        ffn: FeedForward | MoE
        if layer < self.hparams.size_or_zero("leading_dense_block_count"):
            ffn = FeedForward(self, layer)
        else:
            ffn = MoE(self, layer, router=read_router(self, layer, default_sigmoid=True))
        return self.transformer_block(layer, attention, ffn, ffn_norm="post_attention_norm")
