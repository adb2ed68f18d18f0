"""Qwen 3, dense or a mixture of experts: Qwen 2's blocks, with a norm on each head of Q and K."""

from syclama.layers import Attention, Block, FeedForward, MoE
from syclama.models.qwen2 import Qwen2


class Qwen3(Qwen2):
    def block(self, index: int) -> Block:
        attention = Attention(self, index, self.rope, head_norms=True)
        feed = MoE(self, index) if self.architecture == "qwen3moe" else FeedForward(self, index)
        return self.plain_block(index, attention, feed)
