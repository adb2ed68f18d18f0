"""Gemma 3: Gemma 2's blocks with norms on Q and K and no cap. Five in six have a window and their own RoPE."""

from syclama.layers import Attention, Block, read_rope
from syclama.models.gemma2 import Gemma2


class Gemma3(Gemma2):
    layers_of_27b = 62

    def prepare(self) -> None:
        super().prepare()
        self.window_rope = read_rope(self, windowed=True)

    def block(self, index: int) -> Block:
        window = self.window(index, period=6)
        rope = self.window_rope if window else self.rope
        return self.gemma_block(
            index, Attention(self, index, rope, head_norms=True, window=window, scale=self.score_scale())
        )
