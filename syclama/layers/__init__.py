"""The layers that architectures are built from. A model file imports what it needs from here.

A layer has two phases. Its constructor declares its weights, which checks their shapes against the file's header and
reads no data. Calling it records its operations through a `Step` into a command graph, which the runtime runs later.

Activations are `Rows`, an f32 matrix of shape [tokens, width]. `LazyRows` are rows with a norm or an activation
function still to be applied, which the next matmul fuses into its input.
"""

from graphs.norm import Norm
from graphs.rows import Rows
from graphs.rowwise import LazyRows
from syclama.layers.attention import Attention, SharedKV, read_head_dim
from syclama.layers.blocks import FeedForwardLayer, Layer, MixerLayer, TransformerBlock
from syclama.layers.decoder import Decoder, is_nth_layer
from syclama.layers.delta_net import DeltaNet
from syclama.layers.feed_forward import Activation, FeedForward, activate
from syclama.layers.latent_attention import LatentAttention
from syclama.layers.mamba import Mamba
from syclama.layers.moe import MoE, read_router
from syclama.layers.norm import RMSNorm
from syclama.layers.rope import read_mrope, read_rope, read_sliding_window_rope, yarn_mscale
from syclama.layers.step import Step

__all__ = [
    "Activation",
    "Attention",
    "Decoder",
    "DeltaNet",
    "FeedForward",
    "FeedForwardLayer",
    "LatentAttention",
    "Layer",
    "LazyRows",
    "Mamba",
    "MixerLayer",
    "MoE",
    "Norm",
    "RMSNorm",
    "Rows",
    "SharedKV",
    "Step",
    "TransformerBlock",
    "activate",
    "is_nth_layer",
    "read_head_dim",
    "read_mrope",
    "read_rope",
    "read_router",
    "read_sliding_window_rope",
    "yarn_mscale",
]
