"""Gemma 2 has a norm before and after each half of a block.

    x = x + rms_norm(attention(rms_norm(x)))    # soft-capped scores; a sliding window in every other layer
    x = x + rms_norm(ffn(rms_norm(x)))          # GeGLU

The embeddings are multiplied by sqrt(n_embd), and the logits are soft-capped too.
"""

from dataclasses import dataclass

from syclama.layers import (
    Activation,
    Attention,
    Decoder,
    FeedForward,
    Layer,
    RMSNorm,
    Rows,
    Step,
    TransformerBlock,
    read_rope,
)
from syclama.layers.blocks import FeedForwardNetwork


@dataclass
class GemmaBlock(TransformerBlock):
    """The block of Gemma 2, 3 and 4. Only Gemma 4 has an `output_scale`, which multiplies the block's result."""

    post_attention_norm: RMSNorm
    post_ffn_norm: RMSNorm
    output_scale: float

    def finish(self, step: Step, x: Rows, mixed: Rows) -> None:
        """Do all that follows attention, whose heads' outputs are `mixed`, and update `x` in place."""
        attention_output = step.project(mixed, self.mixer.out_proj)
        step.norm(attention_output, self.post_attention_norm, residual=x, out=x)
        ffn_output = self.ffn(step, self.ffn_norm(x))
        step.norm(ffn_output, self.post_ffn_norm, residual=x, scale=self.output_scale, out=x)


class Gemma2(Decoder):
    """The `gemma2` architecture, and the base of the later Gemmas."""

    n_layers_of_27b = 46

    def setup(self) -> None:
        self.embedding_factor = self.n_embd**0.5
        self.final_logit_softcap = self.hparams.number("final_logit_softcapping", 0.0)
        self.rope = read_rope(self)

    def make_layer(self, layer: int) -> Layer:
        attention = Attention(
            self,
            layer,
            rope=self.rope,
            window=self.sliding_window(layer, full_attention_every=2),
            scale=self.attention_scale(),
            softcap=self.hparams.number("attn_logit_softcapping", 0.0),
        )
        return self.gemma_block(layer, attention, FeedForward(self, layer, Activation.GEGLU))

    def attention_scale(self) -> float | None:
        """Return the factor on the scores, or None for the usual 1 / sqrt(head_dim).

        The 27B models use 1 / sqrt(n_embd / n_heads). llama.cpp's files do not say so, and their depth identifies them.
        """
        default = 0.0
        if self.n_layers == self.n_layers_of_27b:
            default = (self.n_embd / self.hparams.size("attention.head_count")) ** -0.5
        return self.hparams.number("attention.scale", default) or None

    def gemma_block(
        self, layer: int, attention: Attention, ffn: FeedForwardNetwork, output_scale: float = 1.0
    ) -> GemmaBlock:
        return GemmaBlock(
            mixer_norm=self.norm(layer, "attn_norm"),
            mixer=attention,
            ffn_norm=self.norm(layer, "ffn_norm"),
            ffn=ffn,
            post_attention_norm=self.norm(layer, "post_attention_norm"),
            post_ffn_norm=self.norm(layer, "post_ffw_norm"),
            output_scale=output_scale,
        )
