"""Qwen 3.5 and 3.6, dense or a mixture with a shared expert: three gated delta-nets to each gated attention.

RoPE's sections are for images. In text all of them have the token's position, which makes it the usual RoPE.
"""

from syclama.layers import Attention, Block, Decoder, DeltaNet, FeedForward, MoE, read_rope


class Qwen35(Decoder):
    may_have_head = True
    deals_heads = True  # its files deal the value heads out to the key heads in turn

    def prepare(self) -> None:
        self.weights.ignore("v.", "mm.", "mtp.")  # Ollama keeps vision and a head of its own kind in the same file
        self.rope, interval = read_rope(self), self.size("full_attention_interval", 4)
        flags = self.each_layer("attention.recurrent_layers", self.n_layers)
        if not flags and 0 in (kv_heads := self.each_layer("attention.head_count_kv", self.n_layers) or []):
            flags = [not count for count in kv_heads]
        self.recurrent = {
            index for index in range(self.n_layers) if (flags[index] if flags else (index + 1) % interval)
        }

    def block(self, index: int) -> Block:
        mixer = (
            DeltaNet(self, index, adjacent=not self.flag("ssm.v_head_reordered", self.deals_heads))
            if index in self.recurrent
            else Attention(self, index, self.rope, head_norms=True, gated=True)
        )
        feed = FeedForward(self, index) if self.architecture == "qwen35" else MoE(self, index)
        return self.plain_block(index, mixer, feed, "post_attention_norm")
