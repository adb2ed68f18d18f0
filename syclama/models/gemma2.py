"""Gemma 2: a norm before and after each half of a block, GELU, capped scores, and a window in every other block."""

from dataclasses import dataclass

from graphs.norm import Norm
from graphs.rows import Rows
from graphs.rowwise import RowFunction, rms_norm
from syclama.layers import Attention, Block, Decoder, FeedForward, read_rope
from syclama.layers.decoder import FeedForwardPart
from syclama.layers.step import Step


@dataclass
class GemmaBlock(Block):
    after_mixer: Norm
    after_feed: Norm
    factor: float  # of the block's result

    def finish(self, step: Step, x: Rows, mixed: Rows) -> None:
        step.norm_gate_add(step.project(mixed, self.mixer.out), self.after_mixer, base=x, out=x)
        fed = self.feed(step, rms_norm(x, self.feed_norm, self.epsilon))
        step.norm_gate_add(fed, self.after_feed, base=x, factor=self.factor, out=x)


class Gemma2(Decoder):
    layers_of_27b = 46

    def prepare(self) -> None:
        self.embedding_factor, self.logit_cap = self.n_embd**0.5, self.real("final_logit_softcapping", 0.0)
        self.rope = read_rope(self)

    def score_scale(self) -> float | None:
        """llama.cpp's files do not say it. The 27B models scale by their width for each head, not by the head size."""
        usual = (
            (self.n_embd / self.size("attention.head_count")) ** -0.5 if self.n_layers == self.layers_of_27b else 0.0
        )
        return self.real("attention.scale", usual) or None

    def gemma_block(
        self, index: int, attention: Attention, feed: FeedForwardPart | None = None, factor: float = 1.0
    ) -> Block:
        feed = feed or FeedForward(self, index, RowFunction.GEGLU)
        before = self.vector(index, "attn_norm"), attention, self.epsilon, self.vector(index, "ffn_norm"), feed
        return GemmaBlock(*before, self.norm(index, "post_attention_norm"), self.norm(index, "post_ffw_norm"), factor)

    def block(self, index: int) -> Block:
        window, cap = self.window(index, period=2), self.real("attn_logit_softcapping", 0.0)
        return self.gemma_block(
            index, Attention(self, index, self.rope, window=window, scale=self.score_scale(), softcap=cap)
        )
