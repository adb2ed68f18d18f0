"""Nemotron 3: each layer is one of Mamba-2, attention with no RoPE, or experts with a squared ReLU."""

from dataclasses import dataclass

from graphs.rows import Rows
from graphs.rowwise import RowFunction, rms_norm
from sycl_backend import Buffer
from syclama.layers import Attention, Decoder, FeedForward, Mamba, MoE, read_router
from syclama.layers.decoder import FeedForwardPart, Layer, MixerLayer
from syclama.layers.step import Step


@dataclass
class FeedLayer:
    norm: Buffer
    feed: FeedForwardPart
    epsilon: float
    state = None

    def mix(self, step: Step, x: Rows) -> Rows:
        return x

    def finish(self, step: Step, x: Rows, mixed: Rows) -> None:
        self.feed(step, rms_norm(x, self.norm, self.epsilon), onto=x)


class NemotronH(Decoder):
    epsilon_keys = ("layer_norm_rms_epsilon", "layer_norm_epsilon")

    def prepare(self) -> None:
        """Its layers share nothing."""

    def block(self, index: int) -> Layer:
        norm = self.vector(index, "attn_norm")
        if f"blk.{index}.ssm_in.weight" in self.weights:
            return MixerLayer(norm, Mamba(self, index), self.epsilon)
        if f"blk.{index}.attn_output.weight" in self.weights:
            return MixerLayer(norm, Attention(self, index, None), self.epsilon)
        if f"blk.{index}.ffn_up.weight" in self.weights:
            return FeedLayer(norm, FeedForward(self, index, RowFunction.SQUARED_RELU), self.epsilon)
        experts = MoE(self, index, RowFunction.SQUARED_RELU, read_router(self, index, sigmoid=True))
        return FeedLayer(norm, experts, self.epsilon)
