"""Llama, Mistral and Mixtral: pre-norm blocks of attention and SwiGLU. RoPE turns neighbouring values."""

from syclama.layers import Attention, Block, Decoder, FeedForward, MoE, read_rope


class Llama(Decoder):
    def prepare(self) -> None:
        self.rope = read_rope(self, interleaved=True)

    def block(self, index: int) -> Block:
        attention = Attention(self, index, self.rope, window=self.count("attention.sliding_window") or None)
        feed = MoE(self, index) if self.count("expert_count") else FeedForward(self, index)
        return self.plain_block(index, attention, feed)
