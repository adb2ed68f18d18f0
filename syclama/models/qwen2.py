"""Qwen 2 and 2.5: Llama's blocks, with biases on Q, K and V. RoPE turns values that are half a head apart."""

from syclama.layers import Attention, Block, Decoder, FeedForward, read_rope


class Qwen2(Decoder):
    def prepare(self) -> None:
        self.rope = read_rope(self)

    def block(self, index: int) -> Block:
        return self.plain_block(index, Attention(self, index, self.rope), FeedForward(self, index))
