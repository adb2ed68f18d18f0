"""Gemma 4's vision transformer has the language model's blocks, with RoPE in two dimensions.

Each token is the mean of 3 x 3 patches. The larger models standardize that mean, and the small ones clamp the input and
the output of each linear layer.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from graphs.average_pool import Standardization
from graphs.rows import Rows
from graphs.rowwise import LazyRows
from syclama.vision.encoder import Linear
from syclama.vision.gemma4 import POOL_SIZE, Gemma4Encoder
from syclama.vision.step import EncoderStep
from syclama.vision.vit import ViTBlock, patch_embedding, read_attention
from syclama.weights import Extent, OutputRows, Projection
from syclama.weights.derived import dequantize

_ROPE_BASE = 100.0


class Bounds(NamedTuple):
    """The range that values are clamped to."""

    low: float = -math.inf
    high: float = math.inf


class _Group(NamedTuple):
    """Linear layers that clamp their input alike, and so can be one matmul."""

    input_bounds: Bounds
    projection: Projection
    names: list[str]


class ClippedLinear(Linear):
    """Linear layers that share an input. Each computes clamp(W clamp(x)), with bounds of its own."""

    def __init__(self, groups: list[_Group], output_bounds: dict[str, Bounds]) -> None:
        """`output_bounds` has the layers in the order of their results."""
        self._groups = groups
        self._output_bounds = output_bounds

    def __call__(self, step: EncoderStep, x: Rows | LazyRows, onto: Rows | None = None) -> list[Rows]:
        products: dict[str, Rows] = {}
        for group in self._groups:
            clamped = step.clamp(x, *group.input_bounds)
            products.update(zip(group.names, step.matmul(clamped, group.projection), strict=True))
        results = [step.clamp(products[name], *bounds, in_place=True) for name, bounds in self._output_bounds.items()]
        return [step.add(results[0], onto)] if onto else results


class Gemma4V(Gemma4Encoder):
    """The projector type `gemma4v`."""

    def setup(self) -> None:
        self.merge = self.hparams.size("projector.scale_factor", POOL_SIZE)
        # After the file's normalization, the model itself maps x to 2 x - 1.
        self.mean = tuple(mean + std / 2 for mean, std in zip(self.mean, self.std, strict=True))
        self.std = tuple(std / 2 for std in self.std)
        self.attention = read_attention(self, scale=1.0, rope_base=_ROPE_BASE, columns_first=True)
        self._patch_embedding = patch_embedding(self)
        self._blocks = [
            ViTBlock(self, layer, rms_norms=True, v_norm=True, rope_in_halves=True)
            for layer in range(self.hparams.size("block_count"))
        ]
        self._standardization = None
        if "v.std_bias" in self.weights:
            bias = self.weights.vector("v.std_bias", self.n_embd)
            self._standardization = Standardization(bias, self.weights.vector("v.std_scale", self.n_embd))
        self.setup_gemma4()

    def linear(self, prefix: str, n_inputs: Extent, outputs: Mapping[str, OutputRows]) -> Linear:
        output_bounds = {name: self._read_bounds(f"{prefix}{name}.output") for name in outputs}
        outputs_by_bounds = defaultdict[Bounds, dict[str, OutputRows]](dict)
        for name, rows in outputs.items():
            outputs_by_bounds[self._read_bounds(f"{prefix}{name}.input")][name] = rows
        if {*outputs_by_bounds, *output_bounds.values()} == {Bounds()}:
            return super().linear(prefix, n_inputs, outputs)
        groups = [
            _Group(bounds, self.weights.projection(prefix, n_inputs, alike), list(alike))
            for bounds, alike in outputs_by_bounds.items()
        ]
        return ClippedLinear(groups, output_bounds)

    def _read_bounds(self, name: str) -> Bounds:
        """Read `<name>_min` and `<name>_max`. Either may be missing or infinite."""
        bounds = Bounds(self._read_scalar(f"{name}_min", -math.inf), self._read_scalar(f"{name}_max", math.inf))
        if not bounds.low <= bounds.high:
            raise self.weights.error(f"{name}_min is {bounds.low} and {name}_max is {bounds.high}; it may be damaged")
        return bounds

    def _read_scalar(self, name: str, default: float) -> float:
        return float(dequantize(self.weights.tensor(name, (1,))).item()) if name in self.weights else default

    def forward(self, step: EncoderStep) -> list[Rows]:
        (x,) = self._patch_embedding(step, step.patches())
        step.add_positions(x, self.positions)
        for block in self._blocks:
            block(step, x)
        pooled = step.average_patches(x, self.merge**2, self.n_embd**0.5, self._standardization)
        return self.project(step, pooled)
