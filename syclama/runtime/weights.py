"""A model's weights. An architecture declares them from the file's header, and they are sized before any is read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dequant import FORMATS, Format
from gguf_io import GGUFFile, TensorInfo
from graphs.matmul import Matrix
from graphs.matmul.matrix import STAGING_BYTES
from graphs.rows import ROW_STEP
from sycl_backend import Buffer, Device, DeviceFacts, Error, footprint

_VECTOR_TYPES = {"f32": np.float32, "f16": np.float16}
# Tensors that a file may hold as one, with their rows one after another.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


class _Source(NamedTuple):
    weight: TensorInfo
    scale: TensorInfo | None = None  # one for the tensor, or one for each expert
    bias: TensorInfo | None = None


@dataclass(frozen=True)
class Projection:
    """A matrix, and the widths of the results that each of its tensors gives."""

    matrix: Matrix
    widths: list[list[int]]


class Weights:
    def __init__(self, file: GGUFFile, facts: DeviceFacts) -> None:
        self.file, self._facts = file, facts
        self._matrices: list[tuple[Matrix, list[_Source]]] = []
        self._vectors: list[tuple[Buffer, Callable[[], np.ndarray]]] = []
        self._unused = dict.fromkeys(file.tensors)
        self.multiplied: dict[tuple[Format, bool], None] = {}  # each format that a matmul reads, and whether as experts

    def fault(self, message: str) -> Error:
        return Error(f"{self.file.path}: {message}")

    def __contains__(self, name: str) -> bool:
        return name in self.file.tensors

    def tensor(self, name: str, shape: tuple[int, ...] | None = None) -> TensorInfo:
        if name not in self:
            raise self.fault(f"the tensor {name} is missing")
        tensor = self.file.tensors[name]
        if shape is not None and _trimmed(tensor.shape) != _trimmed(shape):
            raise self.fault(f"the tensor {name} has shape {tuple(tensor.shape)}, where the metadata implies {shape}")
        self._unused.pop(name, None)
        return tensor

    def ignore(self, *prefixes: str) -> None:
        """Tensors that have no part in the logits."""
        self._unused = {name: None for name in self._unused if not name.startswith(prefixes)}

    def _format(self, tensor: TensorInfo) -> Format:
        if tensor.type not in FORMATS:
            raise self.fault(f"the tensor {tensor.name} has type {tensor.type}; supported are {', '.join(FORMATS)}")
        return FORMATS[tensor.type]

    def _matrix(self, columns: int, sources: list[_Source]) -> Matrix:
        formats = [self._format(source.weight) for source in sources]
        rows = [source.weight.nbytes // f.row_bytes(columns) for source, f in zip(sources, formats, strict=True)]
        affine = any(source.scale or source.bias for source in sources)
        self._matrices.append((Matrix(self._facts, columns, list(zip(formats, rows, strict=True)), affine), sources))
        return self._matrices[-1][0]

    def table(self, name: str, rows: int, columns: int) -> Matrix:
        """Embeddings, to look rows up in."""
        return self._matrix(columns, [_Source(self.tensor(f"{name}.weight", (rows, columns)))])

    def tied(self, table: Matrix) -> Projection:
        return self._projection(table, [[table.tensors[0][1]]], routed=False)

    def _projection(self, matrix: Matrix, widths: list[list[int]], routed: bool) -> Projection:
        self.multiplied |= dict.fromkeys((format, routed) for format, _ in matrix.tensors)
        return Projection(matrix, widths)

    def projection(self, prefix: str, columns: int, rows: Mapping[str, int], n_experts: int = 0) -> Projection:
        """The tensors named in `rows`, which all multiply the same input, with the scales and biases that they have."""
        widths: dict[str, list[int]] = {}
        for name, count in rows.items():
            fused = (f for f, parts in _FUSED.items() if name in parts and f"{prefix}{f}.weight" in self)
            widths.setdefault(next(fused, name), []).append(count)
        sources, experts = [], (n_experts,) if n_experts else ()
        for name, count in ((prefix + name, sum(parts)) for name, parts in widths.items()):
            weight = self.tensor(f"{name}.weight", (*experts, count, columns))
            if n_experts and count % ROW_STEP:
                raise self.fault(f"the experts of {weight.name} have {count} rows, and need a multiple of {ROW_STEP}")
            extras = (f"{name}.scale", experts or (1,)), (f"{name}.bias", (*experts, count))
            sources.append(_Source(weight, *(self._floats(*e) if e[0] in self._unused else None for e in extras)))
            self._unused.pop(f"{name}.input_scale", None)  # for runtimes that round the input to 4-bit floats too
        return self._projection(self._matrix(columns, sources), list(widths.values()), bool(n_experts))

    def _floats(self, name: str, shape: tuple[int, ...]) -> TensorInfo:
        if (tensor := self.tensor(name, shape)).type not in _VECTOR_TYPES:
            raise self.fault(f"the tensor {name} has type {tensor.type}, and must be f32 or f16")
        return tensor

    def vector(self, name: str, *shape: int, change: Callable[[np.ndarray], np.ndarray] = np.asarray) -> Buffer:
        """A small tensor in f32, after a `change` that keeps its size."""
        tensor = self._floats(name, shape)
        self._vectors.append((Buffer(4 * int(np.prod(shape))), lambda: change(_values(tensor).reshape(shape))))
        return self._vectors[-1][0]

    def values(self, name: str, size: int) -> np.ndarray:
        """A small tensor that the host needs."""
        return _values(self._floats(name, (size,)))

    def constant(self, values: np.ndarray) -> Buffer:
        self._vectors.append((Buffer(4 * values.size), lambda: values))
        return self._vectors[-1][0]

    def check_all_used(self) -> None:
        """A tensor that nothing reads means that the results would be wrong."""
        for name in self._unused:
            raise self.fault(f"the tensor {name} belongs to a variant of this architecture that is not supported")

    @property
    def used(self) -> list[TensorInfo]:
        """The tensors of the matrices."""
        return [source.weight for _, sources in self._matrices for source in sources]

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for matrix, _ in self._matrices for buffer in matrix.buffers] + [b for b, _ in self._vectors]

    @property
    def nbytes(self) -> int:
        return footprint(self.buffers)

    def upload(self, device: Device) -> None:
        purpose = f"the model {self.file.path.name}"
        device.require_memory(self.nbytes, purpose, "no context fits; use a smaller quantization of the model")
        device.allocate(self.buffers, purpose)
        for buffer, make in self._vectors:
            device.write(buffer, make().astype(np.float32))
        least = max(matrix.staging_bytes() for matrix, _ in self._matrices)
        staging = device.buffer(max(least, min(STAGING_BYTES, device.facts.max_allocation_bytes)))
        for matrix, sources in self._matrices:
            for index, (weight, scale, bias) in enumerate(sources):
                matrix.upload(device, index, weight.data, staging, weight.release)
                if matrix.affine:
                    n_rows, factors = matrix.tensors[index][1], _values(scale) if scale else np.ones(1)
                    offsets = _values(bias) if bias else np.zeros(n_rows)
                    matrix.write_affine(device, index, factors.repeat(n_rows // len(factors)), offsets)
        device.wait()


def _trimmed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """llama.cpp's tools drop leading dimensions of 1."""
    return _trimmed(shape[1:]) if len(shape) > 1 and shape[0] == 1 else tuple(shape)


def _values(tensor: TensorInfo) -> np.ndarray:
    return tensor.data.view(_VECTOR_TYPES[tensor.type]).astype(np.float32)
