"""Nemotron 3 is a hybrid in which each layer has only one part: x = x + part(rms_norm(x)).

The part is Mamba-2, attention with no RoPE, or a feed-forward network with a squared ReLU, dense or of experts.
"""

from syclama.layers import (
    Activation,
    Attention,
    Decoder,
    FeedForward,
    FeedForwardLayer,
    Layer,
    Mamba,
    MixerLayer,
    MoE,
    read_router,
)


class NemotronH(Decoder):
    """The `nemotron_h_moe` architecture. A layer's tensors show which kind it is."""

    epsilon_keys = ("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon")

    def make_layer(self, layer: int) -> Layer:
        norm = self.norm(layer, "attn_norm")
        if self.has_tensor(layer, "ssm_in"):
            return MixerLayer(norm, Mamba(self, layer))
        if self.has_tensor(layer, "attn_output"):
            return MixerLayer(norm, Attention(self, layer, rope=None))
        if self.has_tensor(layer, "ffn_up"):
            return FeedForwardLayer(norm, FeedForward(self, layer, Activation.SQUARED_RELU))
        router = read_router(self, layer, default_sigmoid=True)
        return FeedForwardLayer(norm, MoE(self, layer, Activation.SQUARED_RELU, router))
