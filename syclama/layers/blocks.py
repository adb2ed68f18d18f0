"""The usual ways to arrange a layer around the residual stream `x`, which is [tokens, n_embd].

A token mixer is the part that passes information between tokens: attention, a delta-net or Mamba. Each layer is
recorded in two halves. `mix` runs the mixer, and `finish` does the rest, which treats each token separately. Between
the two, the runtime may drop the tokens whose outputs nobody needs.
"""

from dataclasses import dataclass
from typing import Protocol

from graphs.rows import Rows
from graphs.rowwise import LazyRows
from syclama.layers.network import DeclaredState
from syclama.layers.norm import RMSNorm
from syclama.layers.step import Step
from syclama.weights import Projection


class Mixer(Protocol):
    """A token mixer. Calling it returns its heads' outputs, and the layer then applies `out_proj` to them."""

    out_proj: Projection

    @property
    def state(self) -> DeclaredState: ...
    def __call__(self, step: Step, x: LazyRows) -> Rows: ...


class FeedForwardNetwork(Protocol):
    """A dense feed-forward network or a mixture of experts."""

    def __call__(self, step: Step, x: LazyRows, onto: Rows | None = None) -> Rows:
        """Return the output. If `onto` is given, the output is added to it in place."""


class Layer(Protocol):
    """One layer of a model. Its `state` is the KV cache or the recurrent state that it needs."""

    @property
    def state(self) -> DeclaredState: ...
    def mix(self, step: Step, x: Rows) -> Rows: ...
    def finish(self, step: Step, x: Rows, mixed: Rows) -> None: ...


@dataclass
class MixerLayer:
    """A layer with no feed-forward network: x += mixer(norm(x))."""

    mixer_norm: RMSNorm
    mixer: Mixer

    @property
    def state(self) -> DeclaredState:
        return self.mixer.state

    def mix(self, step: Step, x: Rows) -> Rows:
        return self.mixer(step, self.mixer_norm(x))

    def finish(self, step: Step, x: Rows, mixed: Rows) -> None:
        step.project(mixed, self.mixer.out_proj, onto=x)


@dataclass
class TransformerBlock(MixerLayer):
    """Llama's pre-norm block: x += mixer(norm(x)), and then x += ffn(norm(x))."""

    ffn_norm: RMSNorm
    ffn: FeedForwardNetwork

    def finish(self, step: Step, x: Rows, mixed: Rows) -> None:
        step.project(mixed, self.mixer.out_proj, onto=x)
        self.ffn(step, self.ffn_norm(x), onto=x)


@dataclass
class FeedForwardLayer:
    """A layer with no mixer, and so with no state: x += ffn(norm(x))."""

    ffn_norm: RMSNorm
    ffn: FeedForwardNetwork
    state = None

    def mix(self, step: Step, x: Rows) -> Rows:
        return x

    def finish(self, step: Step, x: Rows, mixed: Rows) -> None:
        self.ffn(step, self.ffn_norm(x), onto=x)
