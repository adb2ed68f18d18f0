"""Qwen 3.5 and 3.6 are hybrids: three gated delta-net layers come before each layer of gated attention.

The feed-forward network is dense, or a mixture of experts with a shared expert. Multimodal RoPE (M-RoPE) tells
the attention layers the row and the column of an image's tokens.
"""

from syclama.layers import Attention, Decoder, DeltaNet, FeedForward, Layer, MoE, is_nth_layer, read_mrope
from syclama.layers.blocks import Mixer


class Qwen35(Decoder):
    """The `qwen35` and `qwen35moe` architectures."""

    supports_mtp = True
    reorders_value_heads = True
    """Whether files store the delta-net's value heads so that head v belongs to key head v % n_key_heads."""

    def setup(self) -> None:
        # Ollama keeps the vision encoder, and an MTP head in a layout of its own, in the same file.
        self.weights.ignore("v.", "mm.", "mtp.")
        self.rope = read_mrope(self, default_sections=(11, 11, 10))
        self.recurrent_layers = self._find_recurrent_layers()

    def _find_recurrent_layers(self) -> set[int]:
        """Return the indices of the delta-net layers. Files state them in one of three ways."""
        interval = self.hparams.size("full_attention_interval", 4)
        if flags := self.hparams.per_layer("attention.recurrent_layers", self.n_layers):
            return {layer for layer, is_recurrent in enumerate(flags) if is_recurrent}
        kv_heads = self.hparams.per_layer("attention.head_count_kv", self.n_layers) or []
        if 0 in kv_heads:
            return {layer for layer, n_kv_heads in enumerate(kv_heads) if n_kv_heads == 0}
        return {layer for layer in range(self.n_layers) if not is_nth_layer(layer, interval)}

    def make_layer(self, layer: int) -> Layer:
        mixer: Mixer
        if layer in self.recurrent_layers:
            is_reordered = self.hparams.flag("ssm.v_head_reordered", self.reorders_value_heads)
            mixer = DeltaNet(self, layer, adjacent_value_heads=not is_reordered)
        else:
            mixer = Attention(self, layer, rope=self.rope, qk_norm=True, output_gate=True)
        ffn = FeedForward(self, layer) if self.architecture == "qwen35" else MoE(self, layer)
        return self.transformer_block(layer, mixer, ffn, ffn_norm="post_attention_norm")
