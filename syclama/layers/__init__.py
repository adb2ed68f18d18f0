"""The layers that architectures share. Each declares its weights when it is made, and records its steps when called."""

from syclama.layers.attention import Attention
from syclama.layers.decoder import Block, Decoder
from syclama.layers.feed_forward import FeedForward, MoE, read_router
from syclama.layers.latent_attention import LatentAttention
from syclama.layers.recurrent import DeltaNet, Mamba
from syclama.layers.rope import read_rope

__all__ = ["Attention", "Block", "Decoder", "DeltaNet", "FeedForward", "LatentAttention", "Mamba", "MoE"]
__all__ += ["read_rope", "read_router"]
