"""A model's weights. An architecture declares them from the file's header, and they are sized before any is read."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate, compress
from math import prod

import numpy as np

from dequant import FORMATS, Format
from gguf_io import GGUFFile, TensorInfo
from graphs.finite import check_weights
from graphs.matmul import Matrix
from graphs.matmul.matrix import STAGING_BYTES
from graphs.rows import ROW_STEP
from sycl_backend import Buffer, CommandGraph, Device, DeviceFacts, Error, ExecutableGraph, footprint
from syclama.files import file_errors
from syclama.weights.adjusted import adapters_of
from syclama.weights.derived import Derived
from syclama.weights.lora import low_rank_sources
from syclama.weights.shard import Extent, Indivisible, Selection, Shard, length, scaled
from syclama.weights.source import VECTOR_TYPES, MatrixSource, indices, not_finite, values_of

# Tensors that a file may hold as one, with their rows one after another.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
Parts = Extent | list[Extent]  # a tensor's rows, for one result or for several in a row


@dataclass(frozen=True)
class Projection:
    """A matrix, and the widths of the results that each of its tensors gives."""

    matrix: Matrix
    widths: list[list[int]]
    partial: bool = False  # it has some of the columns, so the result is the sum of all ranks'
    adapter: tuple[Matrix, Matrix] | None = None  # the input goes through both, and is added to the result


class Weights:
    def __init__(self, file: GGUFFile, facts: DeviceFacts, shard: Shard) -> None:
        """Every tensor is declared and checked. Only those that `shard` holds are loaded."""
        self.file, self.facts, self.shard = file, facts, shard
        # A layer says what could be divided among ranks, and gets what this device has of it.
        self.divisible_heads, self.divisible_columns = shard.heads, shard.columns
        self._matrices: dict[Matrix, list[MatrixSource]] = {}
        self._absent: dict[Matrix, list[MatrixSource]] = {}
        self._vectors: list[tuple[Buffer, Callable[[], np.ndarray]]] = []
        self._adapters, self.is_loaded = adapters_of(file), False
        self._unused = {name: t for own in (file, *(a.file for a in self._adapters)) for name, t in own.tensors.items()}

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
        self._unused = {name: tensor for name, tensor in self._unused.items() if not name.startswith(prefixes)}

    def _format(self, tensor: TensorInfo) -> Format:
        if tensor.type not in FORMATS:
            raise self.fault(f"the tensor {tensor.name} has type {tensor.type}; supported are {', '.join(FORMATS)}")
        return FORMATS[tensor.type]

    def block_size(self, name: str) -> int:
        """The step in which the columns of `name` can be cut."""
        return max(self._format(self.tensor(f"{name}.weight")).block_size, ROW_STEP)

    def _matrix(self, sources: list[MatrixSource], beside: str = "") -> Matrix:
        """It lies on the device that holds its own tensor, or the one `beside` it."""
        tensors, affine = [(s.format, s.n_rows) for s in sources], any(s.scale or s.bias for s in sources)
        matrix = Matrix(self.facts, length(sources[0].columns), tensors, affine)
        (self._matrices if self.shard.holds(beside or sources[0].weight.name) else self._absent)[matrix] = sources
        return matrix

    def table(self, name: str, rows: int, columns: int) -> Matrix:
        """Embeddings, to look rows up in."""
        return self.table_of(self.tensor(f"{name}.weight", (rows, columns)), rows, columns)

    def table_of(self, tensor: TensorInfo, rows: int, columns: int) -> Matrix:
        return self._matrix([MatrixSource(tensor, self._format(tensor), 1, (range(rows),), (range(columns),))])

    def stack(self, tensor: TensorInfo, heads: Selection) -> Projection:
        """A matrix for each head, which multiply as experts do."""
        *_, rows, columns = tensor.shape
        source = MatrixSource(tensor, self._format(tensor), 1, heads.times(rows).cut, (range(columns),))
        return Projection(self._matrix([source]), [[rows]])

    def holds(self, matrix: Matrix) -> bool:
        return matrix in self._matrices

    def tied(self, table: Matrix) -> Projection:
        if table in self._absent and self.shard.holds("output.weight"):
            self._matrices[table] = self._absent.pop(table)
        sources, n_rows = self._matrices.get(table) or self._absent[table], table.tensors[0][1]
        return Projection(table, [[n_rows]], adapter=self._adapter(sources, [{"output.weight": range(n_rows)}]))

    def projection(self, prefix: str, columns: Extent, rows: Mapping[str, Parts], n_experts: int = 0) -> Projection:
        """The tensors named in `rows`, which all multiply the same input, with the scales and biases that they have."""
        stored, named = defaultdict[str, list[Selection]](list), defaultdict[str, dict[str, range]](dict)
        for name, extent in rows.items():
            fused = (f for f, parts in _FUSED.items() if name in parts and f"{prefix}{f}.weight" in self)
            home = next(fused, name)
            first = sum(part.total for part in stored[home])
            stored[home] += map(_selected, extent if isinstance(extent, list) else [extent])
            end = sum(part.total for part in stored[home])
            named[home] |= {f"{prefix}{name}.weight": range(first, end), f"{prefix}{home}.weight": range(end)}
        columns = _selected(columns)
        partial = length(columns.cut) < columns.total
        sources = [self._source(prefix + name, parts, columns, n_experts) for name, parts in stored.items()]
        if partial and self.shard.rank:  # a bias is added once
            sources = [source._replace(bias=None) for source in sources]
        widths = [[length(part.cut) for part in parts] for parts in stored.values()]
        return Projection(self._matrix(sources), widths, partial, self._adapter(sources, [*named.values()]))

    def _adapter(self, sources: list[MatrixSource], parts: list[dict[str, range]]) -> tuple[Matrix, Matrix] | None:
        if not (thin := low_rank_sources(self._adapters, sources, parts)):
            return None
        for name in (name for names in parts for name in names):
            for side in "ab":
                self._unused.pop(f"{name}.lora_{side}", None)
        home = next(iter(parts[0]))
        return self._matrix([thin[0]], home), self._matrix(thin[1], home)

    def _source(self, name: str, parts: list[Selection], columns: Selection, n_experts: int) -> MatrixSource:
        *origins, count = accumulate((part.total for part in parts), initial=0)
        rows = tuple(
            scaled(stretch, 1, origin) for part, origin in zip(parts, origins, strict=True) for stretch in part.cut
        )
        experts = (n_experts,) if n_experts else ()
        weight = self.tensor(f"{name}.weight", (*experts, count, columns.total))
        format = self._format(weight)
        if n_experts and count % ROW_STEP:
            raise self.fault(f"the experts of {weight.name} have {count} rows, and need a multiple of {ROW_STEP}")
        if any(end % format.block_size for stretch in columns.cut for end in (stretch.start, stretch.stop)):
            raise Indivisible(f"{self.shard.size} ranks would cut through the {format} blocks of {weight.name}")
        self._unused.pop(f"{name}.input_scale", None)  # for runtimes that round the input to 4-bit floats too
        extras = (f"{name}.scale", experts or (1,)), (f"{name}.bias", (*experts, count))
        scale, bias = (self._floats(*extra) if extra[0] in self._unused else None for extra in extras)
        return MatrixSource(weight, format, n_experts or 1, rows, columns.cut, scale, bias)

    def _floats(self, name: str, shape: tuple[int, ...]) -> TensorInfo:
        if (tensor := self.tensor(name, shape)).type not in VECTOR_TYPES:
            raise self.fault(f"the tensor {name} has type {tensor.type}, and must be f32 or f16")
        return tensor

    def vector(
        self, name: str, size: Extent, *more: int, change: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> Buffer:
        """A small tensor in f32, after a `change` that keeps its size. `more` are its further dimensions."""
        total, cut = _selected(size)
        tensor, buffer = self._floats(name, (total, *more)), Buffer(4 * length(cut) * prod(more))
        if self.shard.holds(name):
            self._vectors.append((buffer, lambda: change(values_of(tensor).reshape(total, *more)[indices(cut)])))
        return buffer

    def values(self, name: str, size: int) -> np.ndarray:
        """A small tensor that the host needs."""
        return values_of(self._floats(name, (size,)))

    def constant(self, values: np.ndarray) -> Buffer:
        self._vectors.append((Buffer(4 * values.size), lambda: values))
        return self._vectors[-1][0]

    def check_all_used(self, prefix: str = "") -> None:
        """A tensor that nothing reads means that the results would be wrong."""
        for name, tensor in self._unused.items():
            if name not in self and name.startswith(prefix):
                raise Error(f"{tensor.path}: {name} adapts a tensor that this model lacks, or that cannot be adapted")
            if name.startswith(prefix):
                raise self.fault(f"the tensor {name} belongs to a variant of this architecture that is not supported")

    @property
    def matrix_tensors(self) -> list[TensorInfo]:
        """The tensors of the matrices."""
        return [source.weight for sources in self._matrices.values() for source in sources]

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for matrix in self._matrices for buffer in matrix.buffers] + [b for b, _ in self._vectors]

    @property
    def nbytes(self) -> int:
        return footprint(self.buffers)

    @file_errors()
    def upload(self, device: Device) -> None:
        purpose = f"the model {self.file.path.name}"
        device.require_memory(self.nbytes, purpose, "no context fits; use a smaller quantization of the model")
        device.allocate(self.buffers, purpose)
        for buffer, make in self._vectors:
            device.write(buffer, make().astype(np.float32))
        least = max((matrix.staging_bytes() for matrix in self._matrices), default=0)
        staging = device.buffer(max(least, min(STAGING_BYTES, device.hardware.max_allocation_bytes)))
        for matrix, sources in self._matrices.items():
            for index, source in enumerate(sources):
                for first, rows in source.pieces(matrix.rows_within(index, staging)):
                    matrix.upload(device, index, rows, staging, first)
                if isinstance(source.weight, Derived):
                    source.weight.release()
                if matrix.affine:
                    matrix.write_affine(device, index, *source.affine())
        for file in (self.file, *(adapter.file for adapter in self._adapters)):
            file.check_unchanged()
        self._check_finite(device, staging)
        self.is_loaded = True

    def _check_finite(self, device: Device, spare: Buffer) -> None:
        """Quantizing and clamping would hide a NaN from the logits."""
        graph, damaged = CommandGraph(device.facts), np.zeros(len(self._matrices), np.int32)
        device.write(spare, damaged)
        for index, matrix in enumerate(self._matrices):
            for slab in matrix.slabs:
                check_weights(graph, slab, spare.at(4 * index))
        ExecutableGraph(device, graph).run()
        device.read_into(damaged, spare)
        for sources in compress(self._matrices.values(), damaged):
            raise not_finite(sources[0].weight.path, " or ".join(source.weight.name for source in sources))


def _selected(extent: Extent) -> Selection:
    return extent if isinstance(extent, Selection) else Selection(extent, (range(extent),))


def _trimmed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """llama.cpp's tools drop leading dimensions of 1."""
    return _trimmed(shape[1:]) if len(shape) > 1 and shape[0] == 1 else tuple(shape)
