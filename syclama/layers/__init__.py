"""The layers that architectures share. Each declares its weights when it is made, and records its steps when called."""

from syclama.layers.attention import Attention
from syclama.layers.decoder import Block, Decoder
from syclama.layers.delta_net import DeltaNet
from syclama.layers.feed_forward import FeedForward, Mixture
from syclama.layers.rope import read_rope

__all__ = ["Attention", "Block", "Decoder", "DeltaNet", "FeedForward", "Mixture", "read_rope"]
