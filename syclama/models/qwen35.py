"""Qwen 3.5 and 3.6, dense or a mixture with a shared expert: three gated delta-nets to each gated attention.

RoPE's sections are for images. In text all of them have the token's position, which makes it the usual RoPE.
"""

from syclama.layers import Attention, Block, Decoder, DeltaNet, FeedForward, Mixture, read_rope


class Qwen35(Decoder):
    def prepare(self) -> None:
        self.rope, interval = read_rope(self), self.size("full_attention_interval", 4)
        usual = [(index + 1) % interval for index in range(self.n_layers)]
        self.recurrent = self.each_layer("attention.recurrent_layers", self.n_layers) or usual

    def block(self, index: int) -> Block:
        recurrent = self.recurrent[index]
        mixer = DeltaNet(self, index) if recurrent else Attention(self, index, self.rope, head_norms=True, gated=True)
        feed = Mixture(self, index, shared=True) if self.architecture == "qwen35moe" else FeedForward(self, index)
        return self.plain_block(index, mixer, feed, "post_attention_norm")
