"""Cases for the operations on a residual of several streams: HC_PRE and HC_POST."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bench.ops.case import NMSE, Case, require_close, run
from bench.ops.transfer import read_rows, upload_rows
from graphs.norm import Norm
from graphs.streams import add_to_streams, mix_streams
from sycl_backend import CommandGraph, Device

_EPSILON = 1e-6


def _random_gates(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """The first and the last gate are so large that a plain exponential would overflow."""
    gates = 3 * rng.standard_normal(shape, np.float32)
    gates.flat[[0, -1]] = -200, 200
    return gates


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x.astype(np.float64)))


@dataclass(frozen=True)
class MixStreams(Case):
    """Collapses the `n_hc` streams of each token, with gates or by their mean."""

    OP = "HC_PRE"

    n_embd: int
    n_hc: int
    n_tokens: int
    gated: bool

    def check(self, device: Device) -> str:
        rng = self.rng()
        x = rng.standard_normal((self.n_tokens, self.n_hc, self.n_embd), np.float32)
        gates = _random_gates(rng, *x.shape)
        want = (x * _sigmoid(gates)).sum(axis=1) if self.gated else x.mean(axis=1, dtype=np.float64)

        graph = CommandGraph(device.facts)
        gate_rows = upload_rows(device, gates.reshape(self.n_tokens, -1)) if self.gated else None
        out = upload_rows(device, np.zeros_like(want))
        mix_streams(graph, upload_rows(device, x.reshape(self.n_tokens, -1)), self.n_hc, gate_rows, out)
        run(device, graph)
        return require_close("the result", read_rows(device, out), want, NMSE)


@dataclass(frozen=True)
class AddToStreams(Case):
    """Adds a sublayer's output to the `n_hc` streams of each token, and may then normalize each."""

    OP = "HC_POST"

    n_embd: int
    n_hc: int
    n_tokens: int
    norm: bool

    def check(self, device: Device) -> str:
        rng = self.rng()
        flat = (self.n_tokens, self.n_hc * self.n_embd)
        x = rng.standard_normal((self.n_tokens, self.n_hc, self.n_embd), np.float32)
        update = rng.standard_normal((self.n_tokens, self.n_embd), np.float32)
        gates = _random_gates(rng, self.n_tokens, self.n_hc)
        weight = rng.uniform(0.5, 1.5, x.shape[1:]).astype(np.float32)
        want = x + update[:, None] * 2 * _sigmoid(gates)[..., None]

        graph = CommandGraph(device.facts)
        streams = upload_rows(device, x.reshape(flat))
        normed = upload_rows(device, np.zeros(flat))
        norm = Norm(device.upload(weight), _EPSILON, per_slice=True) if self.norm else None
        add_to_streams(graph, streams, upload_rows(device, update), upload_rows(device, gates), norm, normed)
        run(device, graph)
        if self.norm:
            want_normed = want / np.sqrt(np.square(want).mean(axis=2, keepdims=True) + _EPSILON) * weight / self.n_hc
            require_close("the norm", read_rows(device, normed), want_normed.reshape(flat), NMSE)
        return require_close("the residual", read_rows(device, streams), want.reshape(flat), NMSE)


def cases() -> Iterator[Case]:
    # The last streams are too short to give each lane of a sub-group a vector.
    for sizes in ((2560, 4, 1), (2560, 4, 37), (288, 2, 5), (48, 3, 7)):
        for option in (True, False):
            yield MixStreams(*sizes, gated=option)
            yield AddToStreams(*sizes, norm=option)
