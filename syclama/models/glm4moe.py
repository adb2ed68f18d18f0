"""GLM 4.5 to 4.7: a RoPE over half of each head, some dense blocks, and then experts that a sigmoid chooses."""

from syclama.layers import Attention, Block, Decoder, FeedForward, MoE, read_rope, read_router


class Glm4Moe(Decoder):
    may_have_head = True

    def prepare(self) -> None:
        self.rope = read_rope(self)

    def block(self, index: int) -> Block:
        attention = Attention(self, index, self.rope, head_norms=f"blk.{index}.attn_q_norm.weight" in self.weights)
        dense = index < self.count("leading_dense_block_count")
        feed = FeedForward(self, index) if dense else MoE(self, index, router=read_router(self, index, sigmoid=True))
        return self.plain_block(index, attention, feed, "post_attention_norm")
