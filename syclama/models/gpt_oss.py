"""gpt-oss: attention with sinks, windowed in every other block, and a mixture of experts. All of it has biases."""

from graphs.rowwise import RowFunction
from syclama.layers import Attention, Block, Decoder, MoE, read_rope


class GptOss(Decoder):
    def prepare(self) -> None:
        self.rope = read_rope(self, round_ramp=False)

    def block(self, index: int) -> Block:
        attention = Attention(self, index, self.rope, window=self.window(index, period=2), sinks=True)
        return self.plain_block(index, attention, MoE(self, index, RowFunction.CLAMPED_SWIGLU), "post_attention_norm")
