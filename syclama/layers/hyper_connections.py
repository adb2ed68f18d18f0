"""Qwen 4's hyper-connections, which take the place of a layer's norms.

The residual `x` is several streams of n_embd values side by side, [tokens, n_streams * n_embd]. A sublayer reads a
gated mean of the normalized streams, and its output is added to each stream with a weight of its own:

    normed = norm(x) / n_streams                                # each stream has its own norm
    input = sum(normed * sigmoid(up(silu(down(normed)))))       # over the streams
    x += sublayer(input) * 2 * sigmoid(inject(normed))          # one gate for each stream

The model divides by n_streams after `down`, after `inject` and for the mean. Dividing `normed` does all three at once.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from graphs.norm import Norm
from graphs.rows import Rows
from graphs.rowwise import LazyRows, RowFunction
from syclama.layers.blocks import FeedForwardNetwork, Mixer
from syclama.layers.decoder import Decoder
from syclama.layers.network import DeclaredState, MixerOutput
from syclama.layers.step import Step


def stream_norm(model: Decoder, name: str) -> Norm:
    """Declare `<name>.weight` as an RMS norm that has weights for each stream. A file may give it as a matrix."""
    name = f"{name}.weight"
    is_flat = len(model.weights.tensor(name).shape) == 1
    shape = (model.residual_width,) if is_flat else (model.n_streams, model.n_embd)
    return Norm(model.weights.vector(name, *shape), model.epsilon, per_slice=True)


class HyperConnection:
    """The norm and the low-rank gates before one sublayer, or before the output layer."""

    def __init__(self, model: Decoder, prefix: str, name: str, injects: bool = True) -> None:
        """Declare the tensors `<prefix><name>_norm`, `_down` and `_up`, and `_inject` unless nothing is added back."""
        self._n_streams = model.n_streams
        weights = model.weights
        rank = model.hparams.size("hyper_connection.low_rank")
        self.norm = stream_norm(model, f"{prefix}{name}_norm")
        outputs = {f"{name}_down": rank}
        if injects:
            outputs[f"{name}_inject"] = model.n_streams
        self._down = weights.projection(prefix, model.residual_width, outputs)
        self._up = weights.projection(prefix, rank, {f"{name}_up": model.residual_width})
        # SwiGLU times ones is a plain SiLU, which `up` then computes as it reads its input.
        self._ones = weights.constant(np.ones(rank, np.float32))

    def normalize(self, step: Step, x: Rows) -> Rows:
        return step.norm(x, self.norm, head_dim=x.width // self._n_streams, scale=1 / self._n_streams)

    def read(self, step: Step, normed: Rows, out: Rows | None = None) -> list[Rows]:
        """Return the sublayer's input, [tokens, n_embd]. If it injects, its gates follow, [tokens, n_streams]."""
        low_rank, *inject_gates = step.matmul(normed, self._down)
        (gates,) = step.matmul(LazyRows(low_rank, RowFunction.SWIGLU, self._ones), self._up)
        return [step.mix_streams(normed, self._n_streams, gates, out), *inject_gates]

    def collapse(self, step: Step, x: Rows, out: Rows | None = None) -> Rows:
        """Return what the output layer reads of the last layer's streams. `out` may overlap `x`."""
        return self.read(step, self.normalize(step, x), out)[0]


@dataclass
class HyperConnectedBlock:
    """A layer whose mixer and feed-forward network each have a hyper-connection."""

    mixer_connection: HyperConnection
    mixer: Mixer
    ffn_connection: HyperConnection
    ffn: FeedForwardNetwork
    ngrams: Callable[[Step, Rows], None] | None = None
    """It adds n-gram embeddings to the streams, before all else."""

    @property
    def state(self) -> DeclaredState:
        return self.mixer.state

    def mix(self, step: Step, x: Rows) -> Rows:
        if self.ngrams:
            self.ngrams(step, x)
        connection = self.mixer_connection
        mixer_input, inject_gates = connection.read(step, connection.normalize(step, x))
        return MixerOutput.of(self.mixer(step, LazyRows(mixer_input)), inject_gates)

    def finish(self, step: Step, x: Rows, mixed: Rows) -> None:
        assert isinstance(mixed, MixerOutput)
        update = step.project(mixed.rows, self.mixer.out_proj)
        _, normed = step.add_to_streams(x, update, mixed.gates, self.ffn_connection.norm)
        ffn_input, inject_gates = self.ffn_connection.read(step, normed)
        step.add_to_streams(x, self.ffn(step, LazyRows(ffn_input)), inject_gates)
