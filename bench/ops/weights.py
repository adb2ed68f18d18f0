"""CPY, GET_ROWS and MUL_MAT: the operations that read and write block formats."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from bench.ops import reference
from bench.ops.case import NARROW_NMSE, NMSE, Case, Workload, require_close, require_equal, run
from dequant import FORMATS, WRITABLE_FORMATS, Strided, convert
from graphs.gather import gather
from graphs.matmul import Matrix, embed, matmul
from graphs.matmul.kernels import gpu_kernels, variant_name
from graphs.matmul.onednn import calls_in
from graphs.rows import ROW_STEP, Rows
from graphs.rowwise import LazyRows, RowFunction, gated, rms_norm
from graphs.tuning import blocks
from graphs.tuning.limits import timed
from sycl_backend import CommandGraph, Device, DeviceFacts, ExecutableGraph, round_up

_CODE_BYTES = {"q6_k": np.s_[:192], "q2_k": np.s_[:80], "q3_k": np.s_[:96]}
_CODE_BYTES |= dict.fromkeys(("tq1_0", "tq2_0", "iq1_m"), np.s_[:48])


def upload_rows(device: Device, values: np.ndarray) -> Rows:
    """With NaN in the padding, which nothing may use."""
    padded = np.full((len(values), round_up(values.shape[1], ROW_STEP)), np.nan, np.float32)
    padded[:, : values.shape[1]] = values
    return Rows(device.upload(padded).at(0), len(values), values.shape[1], padded.shape[1])


def read_rows(device: Device, rows: Rows) -> np.ndarray:
    return np.stack([device.read(rows.part(index, 1).place, rows.width) for index in range(rows.count)])


def upload_matrix(
    device: Device,
    columns: int,
    tensors: list[tuple[str, np.ndarray]],
    affine: bool = False,
    facts: DeviceFacts | None = None,
) -> Matrix:
    matrix = Matrix(facts or device.facts, columns, [(FORMATS[name], len(data)) for name, data in tensors], affine)
    device.allocate(matrix.buffers)
    staging = device.buffer(2 * matrix.staging_bytes())
    for index, (_, data) in enumerate(tensors):
        matrix.upload(device, index, data, staging)
    return matrix


def multiplies_halves(graph: CommandGraph) -> bool:
    return bool(calls_in(graph)) or any(kernel.name == "matmul_xmx" for kernel in graph.kernels)


def passing_over(facts: DeviceFacts, count: int, names: str, routed: bool) -> DeviceFacts:
    """`facts` with which a prompt passes over our first `count` candidates, or takes the last if there are no more."""
    formats = [FORMATS[name] for name in names.split("+")]
    passed = {variant_name(k, f, routed) for f in formats for k in gpu_kernels(facts, f, routed)[:-1][:count]}
    return facts.with_tuning(rejected=facts.tuning.rejected | passed)


@dataclass(frozen=True)
class Copy(Case):
    """Quantizing and dequantizing must equal `gguf`'s, value for value."""

    OP = "CPY"

    type_src: str
    type_dst: str
    width: int
    interleaved: bool  # the source's heads lie [head][token], with gaps between

    def _source(self, n_rows: int) -> np.ndarray:
        rng = self.rng()
        if not FORMATS[self.type_dst].quantized:
            return blocks.random_blocks(rng, self.type_src, n_rows, self.width)
        if self.type_dst == "iq4_nl":  # gguf cannot quantize it
            return blocks.quantize(blocks.storable(rng, "iq4_nl", (n_rows, self.width)), self.type_src)
        values = rng.standard_normal((n_rows, self.width)) * 10.0 ** rng.integers(-6, 4, (n_rows, 1))
        # Zeros, constants, both signs of the extreme in either order, and values halfway between codes.
        values[0], values[1], values[2], values[3] = (
            0,
            3,
            np.resize([2, -2, 1], self.width),
            np.resize([-2, 2, 1], self.width),
        )
        values[4:8] = rng.integers(-254, 255, (4, self.width)) / 2
        values[4:8, ::32] = 127
        return blocks.quantize(values, self.type_src)

    def check(self, device: Device) -> str:
        n_tokens, n_heads, source, target = 21, 3, FORMATS[self.type_src], FORMATS[self.type_dst]
        data = self._source(n_tokens * n_heads).reshape(n_tokens, n_heads, -1)
        if self.interleaved:
            spread = np.full((n_heads, 2 * n_tokens, data.shape[2]), 0xFF, np.uint8)
            spread[:, ::2] = data.swapaxes(0, 1)
            layout = Strided(device.upload(spread), source, 2 * spread.strides[1], spread.strides[0])
        else:
            layout = Strided.dense(device.upload(data), source, n_heads, self.width)
        shape = (n_tokens, n_heads, target.row_bytes(self.width))
        out, graph = device.buffer(int(np.prod(shape))), CommandGraph(device.facts)
        convert(graph, layout, Strided.dense(out, target, n_heads, self.width), (n_tokens, n_heads, self.width))
        run(device, graph)
        got, values = device.read(out, shape, np.uint8), blocks.dequantize(data, self.type_src)
        want = (
            values
            if self.type_dst == "iq4_nl"
            else blocks.dequantize(blocks.quantize(values, self.type_dst), self.type_dst)
        )
        return require_equal("the result", blocks.dequantize(got, self.type_dst), want)


@dataclass(frozen=True)
class GetRows(Case):
    """Embedding lookup in a repacked matrix, and then picking rows of the result."""

    OP = "GET_ROWS"

    type: str
    rows: int
    width: int

    def check(self, device: Device) -> str:
        rng, graph = self.rng(), CommandGraph(device.facts)
        data, tokens = (
            blocks.random_blocks(rng, self.type, self.rows, self.width),
            rng.integers(0, self.rows, 40, np.int32),
        )
        rows = embed(graph, upload_matrix(device, self.width, [(self.type, data)]), device.upload(tokens), len(tokens))
        picks = rng.integers(0, len(tokens), 25, np.int32)
        out = gather(graph, rows, device.upload(picks), upload_rows(device, np.zeros((len(picks), self.width))))
        run(device, graph)
        return require_equal("the rows", read_rows(device, out), blocks.dequantize(data, self.type)[tokens[picks]])


@dataclass(frozen=True)
class MulMat(Case):
    OP = "MUL_MAT"

    type_a: str  # several, joined by +, are stacked in one matrix
    m: int  # rows of each
    n: int  # tokens
    k: int
    before: str = "none"  # or rms_norm, swiglu; or worst: the largest codes times the largest inputs, past FP16
    accumulate: bool = False
    candidate: int = 0  # of the gpu family's, for a prompt
    in_place: bool = False  # the result takes the place of the input

    def _graph(self, device: Device) -> CommandGraph:
        return CommandGraph(passing_over(device.facts, self.candidate, self.type_a, routed=False))

    def _input(self, device: Device, rng: np.random.Generator) -> tuple[Rows | LazyRows, np.ndarray]:
        x, other = rng.standard_normal((2, self.n, self.k), np.float32)
        if self.before == "rms_norm":
            return rms_norm(upload_rows(device, x), device.upload(other[0]), 1e-5), reference.rms_norm(
                x, other[0], 1e-5
            )
        if self.before == "swiglu":
            return gated(RowFunction.SWIGLU, upload_rows(device, x), upload_rows(device, other)), reference.swiglu(
                x, other
            )
        if self.before == "worst":
            x = np.sign(x[:, :1]) * np.full_like(x, 1e7)
        return upload_rows(device, x), x.astype(np.float64)

    def _weights(self, rng: np.random.Generator, name: str) -> np.ndarray:
        data = blocks.random_blocks(rng, name, self.m, self.k)
        if self.before == "worst" and (format := FORMATS[name]).quantized:
            codes = _CODE_BYTES.get(name, np.s_[4:])
            data.reshape(-1, format.block_bytes)[:, codes] = 0x7F if name == "q8_0" else 0xFF
        return data

    def check(self, device: Device) -> str:
        rng, graph = self.rng(), self._graph(device)
        tensors = [(name, self._weights(rng, name)) for name in self.type_a.split("+")]
        matrix, (x, exact) = upload_matrix(device, self.k, tensors), self._input(device, rng)
        start = rng.standard_normal((self.n, matrix.padded_rows), np.float32) * self.k**0.5
        out = upload_rows(device, start)
        if self.in_place:
            out = x.x if isinstance(x, LazyRows) else x
            start = read_rows(device, out)
        products = matmul(graph, x, matrix, out, self.accumulate)
        run(device, graph)
        for (name, data), rows, first in zip(tensors, products, matrix.first_rows, strict=True):
            want = exact @ blocks.dequantize(data, name).T + self.accumulate * start[:, first : first + self.m]
            note = require_close(
                f"the {name} product",
                read_rows(device, rows),
                want,
                NARROW_NMSE if FORMATS[name].quantized or multiplies_halves(graph) else NMSE,
            )
        return note

    def workload(self, device: Device) -> Workload:
        rng, graph = self.rng(), self._graph(device)
        data = np.tile(blocks.random_blocks(rng, self.type_a, 64, self.k), (self.m // 64, 1))
        matmul(graph, self._input(device, rng)[0], upload_matrix(device, self.k, [(self.type_a, data)]))
        executable = ExecutableGraph(device, graph)
        return Workload(lambda: timed(device, executable), 2 * self.m * self.n * self.k, data.nbytes)


def cases() -> Iterator[Case]:
    for name, interleaved in product(WRITABLE_FORMATS, (False, True)):
        yield Copy("f32", name, 160, interleaved)
    for name, target, interleaved in product(FORMATS, ("f32", "f16"), (False, True)):
        yield Copy(name, target, 512 if FORMATS[name].quantized else 41, interleaved)
    for name, format in FORMATS.items():
        yield GetRows(name, 77, 512 if format.quantized else 172)
    for name, format in FORMATS.items():
        odd = 3 * format.block_size if format.quantized else 172
        for n, k in product((1, 2, 3, 4, 5, 9, 31, 33, 70, 170), (odd, 2304)):
            yield MulMat(name, 16 if n == 4 else 75, n, k, ("none", "rms_norm", "swiglu")[n % 3], accumulate=n % 2 == 1)
        yield from (MulMat(name, 64, n, 512, "worst") for n in (1, 8))
        yield MulMat(name, 40, 1030, 256)
        yield from (MulMat(name, 75, 1, odd, before) for before in ("none", "swiglu"))
        yield from (MulMat(name, 75, 70, odd, accumulate=n == 2, candidate=n) for n in (1, 2, 3))
    for name, candidate in product(("q4_0", "f16"), range(3)):  # several work-groups each way, and whole tiles
        yield from (MulMat(name, 300, n, 64, accumulate=True, candidate=candidate) for n in (64, 128, 257))
    for name, n in product(("q4_0", "f16"), (1, 3, 64)):
        yield MulMat(name, 256, n, 256, "rms_norm", accumulate=True, in_place=True)
    yield from (MulMat("q4_k+q4_k+q6_k+q8_0+f16", 50, n, 512, "rms_norm") for n in (1, 7, 65))


def perf_cases() -> Iterator[Case]:
    for name in FORMATS:
        yield from (MulMat(name, 4 * 14336, 1, 4096), MulMat(name, 4 * 14336, 8, 4096), MulMat(name, 4096, 512, 14336))
