"""Cases for an image encoder's operations: IM2COL, ADD_TABLE_ROWS, ROPE_2D, and the CPU's MUL_MAT_INT16."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from bench.ops import reference
from bench.ops.case import NMSE, Case, Mismatch, require_close, run
from bench.ops.transfer import read_rows, upload_matrix, upload_rows
from graphs.matmul import matmul
from graphs.norm import norm_gate_add
from graphs.patches import PatchRope, add_table_rows, patch_pixels, patch_rope_table
from graphs.rowwise import RowFunction, gated
from graphs.tuning import blocks
from sycl_backend import CommandGraph, Device

_GRID = (3, 5)  # A tile has so many rows and columns of patches.
_N_PATCHES = 15
_FP16_NMSE = 1e-6  # Rounding both operands to FP16 would cost a tenth of this.


def _shuffled_coordinates(rng: np.random.Generator) -> np.ndarray:
    return rng.permutation(np.argwhere(np.ones(_GRID))).astype(np.int32)


@dataclass(frozen=True)
class Im2Col(Case):
    """Turns a tile's bytes into a normalized row for each patch."""

    OP = "IM2COL"

    size: int

    def check(self, device: Device) -> str:
        rng = self.rng()
        size = self.size
        pixels = rng.integers(0, 256, (_GRID[0] * size, _GRID[1] * size, 3), np.uint8)
        coordinates = _shuffled_coordinates(rng)
        mean = [0.4, 0.5, 0.6]
        std = [0.2, 0.3, 0.5]
        width = device.upload(np.array([pixels.shape[1]], np.int32))
        out = upload_rows(device, np.zeros((_N_PATCHES, 3 * size * size)))
        graph = CommandGraph(device.facts)
        patch_pixels(graph, device.upload(pixels), width, device.upload(coordinates), size, mean, std, out)
        run(device, graph)

        normalized = (pixels / 255 - mean) / std
        want = [normalized[y : y + size, x : x + size].transpose(2, 0, 1).ravel() for y, x in coordinates * size]
        return require_close("the patches", read_rows(device, out), np.array(want), NMSE)


@dataclass(frozen=True)
class AddTableRows(Case):
    """Adds a weighted sum of a table's rows to each row."""

    OP = "ADD_TABLE_ROWS"

    width: int
    n_terms: int

    def check(self, device: Device) -> str:
        rng = self.rng()
        x, table = rng.standard_normal((2, _N_PATCHES, self.width), np.float32)
        indices = rng.integers(0, len(table), (_N_PATCHES, self.n_terms), np.int32)
        weights = rng.standard_normal(indices.shape, np.float32)
        rows = upload_rows(device, x)
        graph = CommandGraph(device.facts)
        add_table_rows(graph, rows, device.upload(table), device.upload(indices), device.upload(weights), self.n_terms)
        run(device, graph)

        want = x + (table[indices].astype(np.float64) * weights[..., None]).sum(1)
        return require_close("the sums", read_rows(device, rows), want, NMSE)


@dataclass(frozen=True)
class Rope2D(Case):
    """Computes the table of cosines and sines for RoPE by row and by column."""

    OP = "ROPE_2D"

    dims: int
    columns_first: bool

    def check(self, device: Device) -> str:
        rng = self.rng()
        coordinates = 17 * _shuffled_coordinates(rng)
        frequencies = rng.random(self.dims // 4, np.float32)
        rope = PatchRope(device.upload(frequencies), self.dims, self.columns_first)
        out = upload_rows(device, np.zeros((_N_PATCHES, 2 * self.dims + 1)))
        graph = CommandGraph(device.facts)
        norm_gate_add(graph, patch_rope_table(graph, rope, device.upload(coordinates), _N_PATCHES).rows, out=out)
        run(device, graph)

        axes = coordinates[:, ::-1] if self.columns_first else coordinates
        angles = (axes[:, :, None] * frequencies.astype(np.float64)).reshape(_N_PATCHES, -1)
        want = np.hstack([np.cos(angles), np.cos(angles), -np.sin(angles), np.sin(angles), np.ones((_N_PATCHES, 1))])
        return require_close("the table", read_rows(device, out), want, NMSE)


@dataclass(frozen=True)
class MulMatInt16(Case):
    """Multiplies [n, k] activations by [m, k] weights in 16-bit integers, and adds a bias and a residual."""

    OP = "MUL_MAT_INT16"

    type_a: str
    m: int
    n: int
    k: int
    before: str = "none"
    """With "swiglu" that is fused into the input. With "worst", each token is a huge multiple of a weight row."""

    def why_unsupported(self, device: Device) -> str | None:
        if device and (device.hardware.family != "cpu" or device.hardware.isa == "plain"):
            return "only CPUs with AVX2 or more multiply 16-bit integers"
        return None

    def check(self, device: Device) -> str:
        rng = self.rng()
        data = blocks.random_blocks(rng, self.type_a, self.m, self.k)
        weights = blocks.dequantize(data, self.type_a).astype(np.float64)
        factors, biases = rng.standard_normal((2, self.m), np.float32)
        matrix = upload_matrix(device, self.k, [(self.type_a, data)], affine=True)
        matrix.write_affine(device, 0, factors, biases)
        x, up = rng.standard_normal((2, self.n, self.k), np.float32)
        if self.before == "worst":
            x = 1e7 * np.resize(weights, x.shape).astype(np.float32)
            x[0] = 0
            x[1, 1:] = 0
        rows = upload_rows(device, x)
        is_gated = self.before == "swiglu"
        initial = rng.standard_normal((self.n, matrix.padded_rows), np.float32)
        out = upload_rows(device, initial)
        graph = CommandGraph(device.facts)
        lazy = gated(RowFunction.SWIGLU, rows, upload_rows(device, up)) if is_gated else rows
        (products,) = matmul(graph, lazy, matrix, out, accumulate=True, int16=True)
        if graph.kernels[-1].name != "matmul_int16":
            raise Mismatch(f"{graph.kernels[-1].name} took the place of the int16 kernel")
        run(device, graph)

        values = reference.swiglu(x, up) if is_gated else x
        want = values @ weights.T * factors + biases + initial[:, : self.m]
        return require_close("the product", read_rows(device, products), want, _FP16_NMSE)


def cases() -> Iterator[Case]:
    yield from map(Im2Col, (14, 16))
    yield from (AddTableRows(72, 4), AddTableRows(128, 1))
    yield from (Rope2D(dims, columns_first) for dims, columns_first in product((64, 72), (False, True)))
    for name in ("f16", "bf16"):
        yield MulMatInt16(name, 75, 67, 588, "swiglu")
        yield MulMatInt16(name, 96, 64, 512, "worst")
        yield MulMatInt16(name, 32, 1100, 40)
