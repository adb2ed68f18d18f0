"""Phi 3, 3.5 and 4: Llama's blocks with fused tensors, and a RoPE that has other frequencies in a long context."""

from syclama.layers import Attention, Block, Decoder, FeedForward, read_rope


class Phi3(Decoder):
    gate_is_in_up = True

    def prepare(self) -> None:
        self.rope = read_rope(self)

    def block(self, index: int) -> Block:
        window = self.count("attention.sliding_window")
        attention = Attention(self, index, self.rope, window=window if 0 < window < self.n_ctx_train else None)
        return self.plain_block(index, attention, FeedForward(self, index))
