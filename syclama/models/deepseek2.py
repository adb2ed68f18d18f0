"""DeepSeek V2 and V3, and GLM 4.7 Flash: latent attention, some dense blocks, and then experts."""

from syclama.layers import Block, Decoder, FeedForward, LatentAttention, MoE, read_rope, read_router
from syclama.layers.rope import yarn_gain

_GLM_VOCABULARY = 154880  # its first files do not say that a sigmoid chooses the experts


class DeepSeek2(Decoder):
    may_have_head = True

    def prepare(self) -> None:
        # With this key, YaRN's gain is on the whole score, and not only on the part that turns.
        strength = self.real("rope.scaling.yarn_log_multiplier", 0.0)
        self.rope = read_rope(self, interleaved=True, gain=1.0 if strength else None)
        self.gain = yarn_gain(self, strength) ** 2

    def block(self, index: int) -> Block:
        attention = LatentAttention(self, index, self.rope, self.gain)
        if index < self.count("leading_dense_block_count"):
            return self.plain_block(index, attention, FeedForward(self, index))
        router = read_router(self, index, sigmoid=self.n_vocab == _GLM_VOCABULARY)
        return self.plain_block(index, attention, MoE(self, index, router=router))
