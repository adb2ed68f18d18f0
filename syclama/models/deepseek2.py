"""DeepSeek V2 and V3, and GLM 4.7 Flash, have pre-norm blocks with multi-head latent attention (MLA).

The first few layers are dense. The others are mixtures of experts with a shared expert.
"""

from syclama.layers import Decoder, FeedForward, LatentAttention, Layer, MoE, read_rope, read_router, yarn_mscale

# The first files of GLM 4.7 Flash do not say that its router uses a sigmoid, so its vocabulary's size identifies it.
_GLM_N_VOCAB = 154880


class DeepSeek2(Decoder):
    """The `deepseek2` architecture."""

    supports_mtp = True

    def setup(self) -> None:
        # With this key, YaRN's factor is 1 + strength * log(scaling factor), and applies to the whole score and not
        # only to the part that RoPE rotates. RoPE then adds no factor, and the score gets one for Q and one for K.
        strength = self.hparams.number("rope.scaling.yarn_log_multiplier", 0.0)
        self.rope = read_rope(self, interleaved=True, mscale=1.0 if strength else None)
        self.score_factor = yarn_mscale(self, strength) ** 2

    def make_layer(self, layer: int) -> Layer:
        attention = LatentAttention(self, layer, self.rope, self.score_factor)
        ffn: FeedForward | MoE
        if layer < self.hparams.size_or_zero("leading_dense_block_count"):
            ffn = FeedForward(self, layer)
        else:
            router = read_router(self, layer, default_sigmoid=self.n_vocab == _GLM_N_VOCAB)
            ffn = MoE(self, layer, router=router)
        return self.transformer_block(layer, attention, ffn)
