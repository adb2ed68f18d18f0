"""The registry of a model's weights on one device.

An architecture first declares each tensor that it needs. That checks the tensor against the file's header, and returns
a matrix or a buffer that has a size but no memory yet. So the model's memory is known before `upload` reads any data.

An axis is given as a size, or as a `Selection` of the rows or columns that this device loads.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np

from dequant import FORMATS, Format
from gguf_io import GGUFFile, TensorInfo
from graphs.matmul import Matrix
from graphs.rows import ROW_STEP
from sycl_backend import Buffer, Device, DeviceFacts, Error, footprint, format_bytes
from syclama.files import file_errors
from syclama.notices import note
from syclama.weights.adjusted import adapters_of
from syclama.weights.lora import lora_sources
from syclama.weights.mapped import MappedWeights, load_mode_of
from syclama.weights.selection import Extent, Selection
from syclama.weights.shard import Indivisible, Shard, belongs_to_experts, layer_of
from syclama.weights.source import FLOAT_TYPES, MatrixSource, read_floats
from syclama.weights.upload import allocate_staging, check_finite, upload_matrices

# A file may hold each of these groups as one fused tensor, with the rows of its parts one after another.
_FUSED_TENSORS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
_F32_BYTES = 4
# These tensors only serve a KV cache in 8-bit floats, which we do not have.
_FP8_CACHE_SCALES = (".attn_k.k_scale", ".attn_v.v_scale")
# A tensor's rows make one output, or a list of outputs that lie one after another.
OutputRows = Extent | list[Extent]


@dataclass(frozen=True)
class Projection:
    """One or more linear layers that share an input and run as one matmul, such as Q, K and V."""

    matrix: Matrix
    widths: list[list[int]]
    """For each tensor in the matrix, the widths of the outputs that it gives."""
    partial: bool = False
    """Whether this rank holds only some of the columns, so that its result needs an all-reduce."""
    adapter: tuple[Matrix, Matrix] | None = None
    """LoRA's matrices A and B. They add B (A x) to the result."""
    number: int = -1
    """Its index in `Weights.projections`, which is the same on every device."""
    is_offloaded: bool = False
    """Whether this is a card's view of a projection whose matrices are in host memory."""
    ranges: tuple[range, ...] | None = None
    """The rows that a view from `only_rows` computes."""

    def only_rows(self, ranges: Sequence[range] | None) -> "Projection":
        """Return a view whose results are valid only for these rows of the matrix. None stands for all."""
        if ranges is None:
            return self
        return replace(self, matrix=self.matrix.only_rows(ranges), ranges=tuple(ranges))


class Weights:
    """The weights of one file, for a device like `facts`. All are checked, but only those of `shard` are loaded."""

    def __init__(self, file: GGUFFile, facts: DeviceFacts, shard: Shard) -> None:
        self.file = file
        self.facts = facts
        self.shard = shard
        self.is_loaded = False
        # These are in the order of their declaration, whichever device holds them.
        self.projections: list[Projection] = []
        self.tables: list[Matrix] = []
        self.named_vectors: list[tuple[str, Buffer]] = []
        self._adapters = adapters_of(file)
        self._matrices: dict[Matrix, list[MatrixSource]] = {}
        self._other_devices_matrices: dict[Matrix, list[MatrixSource]] = {}
        is_the_cpu = facts.hardware.family == "cpu" and (shard.is_host or not shard.offload)
        self.mapped = MappedWeights(self._matrices, is_possible=is_the_cpu and load_mode_of(file) != "none")
        # Each small tensor has its buffer, and the function that will read its values.
        self._vectors: list[tuple[Buffer, Callable[[], np.ndarray]]] = []
        self._undeclared = {name: info for name, info in file.tensors.items() if not name.endswith(_FP8_CACHE_SCALES)}
        for adapter in self._adapters:
            self._undeclared.update(adapter.file.tensors)

    def error(self, message: str) -> Error:
        """Return an error that names the model's file."""
        return Error(f"{self.file.path}: {message}")

    # These look at the file's header.

    def __contains__(self, name: str) -> bool:
        return name in self.file.tensors

    def tensor(self, name: str, shape: tuple[int, ...] | None = None) -> TensorInfo:
        """Return a tensor's entry in the header, check its `shape` if one is given, and mark it as used."""
        if name not in self:
            raise self.error(f"the tensor {name} is missing")
        tensor = self.file.tensors[name]
        if shape is not None and _without_leading_ones(tensor.shape) != _without_leading_ones(shape):
            raise self.error(f"the tensor {name} has shape {tuple(tensor.shape)}, where the metadata implies {shape}")
        self._undeclared.pop(name, None)
        return tensor

    def ignore(self, *prefixes: str) -> None:
        """Let `check_all_used` pass over the tensors with these prefixes, which have no effect on the logits."""
        self._undeclared = {name: info for name, info in self._undeclared.items() if not name.startswith(prefixes)}

    def check_all_used(self, prefix: str = "") -> None:
        """Raise an error if a tensor with this prefix was never declared. Without it, the results would be wrong."""
        for name, tensor in self._undeclared.items():
            if not name.startswith(prefix):
                continue
            if name in self:
                raise self.error(f"the tensor {name} belongs to a variant of this architecture that is not supported")
            raise Error(f"{tensor.path}: {name} adapts a tensor that this model lacks, or that cannot be adapted")

    def column_block_size(self, name: str) -> int:
        """Return the multiple at which the columns of `<name>.weight` can be split among ranks."""
        return max(self._format(self.tensor(f"{name}.weight")).block_size, ROW_STEP)

    def _format(self, tensor: TensorInfo) -> Format:
        if tensor.type not in FORMATS:
            raise self.error(f"the tensor {tensor.name} has type {tensor.type}; supported are {', '.join(FORMATS)}")
        return FORMATS[tensor.type]

    def _float_tensor(self, name: str, shape: tuple[int, ...]) -> TensorInfo:
        tensor = self.tensor(name, shape)
        if tensor.type not in FLOAT_TYPES:
            raise self.error(f"the tensor {name} has type {tensor.type}, and must be f32, f16 or bf16")
        return tensor

    # These declare small tensors, which are f32 on the device.

    def vector(
        self, name: str, size: Extent, *inner_shape: int, transform: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> Buffer:
        """Declare a tensor of shape [size, *inner_shape]. `transform` is applied on loading, and must keep its size."""
        rows = Selection.of(size)
        shape = (rows.total, *inner_shape)
        tensor = self._float_tensor(name, shape)
        buffer = Buffer(_F32_BYTES * rows.n_selected * prod(inner_shape))
        self.named_vectors.append((name, buffer))
        if self.shard.holds(name):
            self._vectors.append((buffer, lambda: transform(read_floats(tensor).reshape(shape)[rows.indices()])))
        return buffer

    def constant(self, values: np.ndarray) -> Buffer:
        """Declare a buffer for values that were computed on the host, such as RoPE's frequencies."""
        buffer = Buffer(_F32_BYTES * values.size)
        self._vectors.append((buffer, lambda: values))
        return buffer

    def read_now(self, name: str, size: int) -> np.ndarray:
        """Read a small tensor at once, for use on the host."""
        return read_floats(self._float_tensor(name, (size,)))

    # These declare matrices, which stay quantized on the device.

    def embedding_table(self, name: str, n_rows: int, n_columns: int) -> Matrix:
        """Declare `<name>.weight` as a table to look rows up in. A huge one is a `FileTable`."""
        return self.table_from(self.tensor(f"{name}.weight", (n_rows, n_columns)), n_rows, n_columns)

    def table_from(self, tensor: TensorInfo, n_rows: int, n_columns: int) -> Matrix:
        """Declare a table for a tensor that need not be in the file."""
        source = MatrixSource(tensor, self._format(tensor), 1, Selection.of(n_rows), Selection.of(n_columns))
        self.tables.append(self._add_matrix([source]))
        self.mapped.tables.add(self.tables[-1])
        return self.tables[-1]

    def tied_output(self, table: Matrix) -> Projection:
        """Use the embedding table as the output layer.

        The device with the output layer then loads the table too, unless the table itself was put in host memory.
        """
        sources = self.sources_of(table)
        name = self.name_of(table)
        if name not in self.shard.offload.tensors:
            name = "output.weight"
        if table in self._other_devices_matrices and self.shard.holds(name):
            self._matrices[table] = self._other_devices_matrices.pop(table)
        self.mapped.tables.discard(table)
        n_vocab = sources[0].n_rows
        adapter = self._declare_lora(sources, [{"output.weight": range(n_vocab)}], beside=name)
        return self._add_projection(Projection(table, [[n_vocab]], adapter=adapter))

    def projection_from(self, tensor: TensorInfo, bias_name: str = "") -> Projection:
        """Declare a projection for a matrix that need not be in the file, with the named bias if the file has that."""
        n_rows, n_columns = tensor.shape
        bias = self._float_tensor(bias_name, (n_rows,)) if bias_name in self else None
        source = MatrixSource(tensor, self._format(tensor), 1, Selection.of(n_rows), Selection.of(n_columns), bias=bias)
        return self._add_projection(Projection(self._add_matrix([source]), [[n_rows]]))

    def per_head_projection(self, tensor: TensorInfo, heads: Selection) -> Projection:
        """Declare a tensor of shape [heads, rows, columns]. Its matrices are multiplied as experts' are."""
        *_, n_rows, n_columns = tensor.shape
        source = MatrixSource(tensor, self._format(tensor), 1, heads.times(n_rows), Selection.of(n_columns))
        return self._add_projection(Projection(self._add_matrix([source]), [[n_rows]]))

    def projection(
        self, prefix: str, n_inputs: Extent, outputs: Mapping[str, OutputRows], n_experts: int = 0
    ) -> Projection:
        """Declare the tensors `<prefix><name>.weight` for each name in `outputs`, which all multiply one input.

        The file may hold several of them as one fused tensor. Each may have a `.scale`, a `.bias` and LoRA adapters.
        """
        # Both of these are keyed by the name of the tensor in the file, which may be a fused one.
        stored_outputs = defaultdict[str, list[Selection]](list)
        lora_rows = defaultdict[str, dict[str, range]](dict)
        for name, rows in outputs.items():
            stored_name = self._stored_name(prefix, name)
            parts = stored_outputs[stored_name]
            first_row = sum(part.total for part in parts)
            parts += map(Selection.of, rows if isinstance(rows, list) else [rows])
            end_row = sum(part.total for part in parts)
            lora_rows[stored_name][f"{prefix}{name}.weight"] = range(first_row, end_row)
            lora_rows[stored_name][f"{prefix}{stored_name}.weight"] = range(end_row)

        columns = Selection.of(n_inputs)
        sources = [
            self._source(prefix + name, Selection.concatenate(parts), columns, n_experts)
            for name, parts in stored_outputs.items()
        ]
        is_partial = not columns.is_all
        if is_partial and self.shard.rank > 0:
            # The ranks' results are summed, so only rank 0 adds the bias.
            sources = [source._replace(bias=None) for source in sources]
        widths = [[part.n_selected for part in parts] for parts in stored_outputs.values()]
        matrix = self._add_matrix(sources)
        adapter = self._declare_lora(sources, list(lora_rows.values()), beside=self.name_of(matrix))
        return self._add_projection(Projection(matrix, widths, is_partial, adapter))

    def _add_projection(self, projection: Projection) -> Projection:
        is_offloaded = self.is_offloaded(projection.matrix)
        self.projections.append(replace(projection, number=len(self.projections), is_offloaded=is_offloaded))
        return self.projections[-1]

    def _stored_name(self, prefix: str, name: str) -> str:
        """Return the name of the fused tensor that holds `name` in this file, or `name` itself."""
        for fused_name, part_names in _FUSED_TENSORS.items():
            if name in part_names and f"{prefix}{fused_name}.weight" in self:
                return fused_name
        return name

    def _source(self, name: str, rows: Selection, columns: Selection, n_experts: int) -> MatrixSource:
        """Check `<name>.weight`, and find its scale and its bias."""
        expert_axis = (n_experts,) if n_experts else ()
        weight = self.tensor(f"{name}.weight", (*expert_axis, rows.total, columns.total))
        format = self._format(weight)
        if n_experts and rows.total % ROW_STEP:
            raise self.error(f"the experts of {weight.name} have {rows.total} rows, and need a multiple of {ROW_STEP}")
        if any(span.start % format.block_size or span.stop % format.block_size for span in columns.ranges):
            raise Indivisible(f"{self.shard.size} ranks would cut through the {format} blocks of {weight.name}")

        # An input scale is for runtimes that round the activations to 4-bit or 8-bit floats too, which we do not.
        self._undeclared.pop(f"{name}.input_scale", None)
        # A tensor of either name that the architecture has declared already means something else.
        scale = None
        if f"{name}.scale" in self._undeclared:
            scale = self._float_tensor(f"{name}.scale", expert_axis or (1,))
        bias = None
        if f"{name}.bias" in self._undeclared:
            bias = self._float_tensor(f"{name}.bias", (*expert_axis, rows.total))
        return MatrixSource(weight, format, n_experts or 1, rows, columns, scale, bias)

    def _declare_lora(
        self, sources: list[MatrixSource], rows_by_name: list[dict[str, range]], beside: str
    ) -> tuple[Matrix, Matrix] | None:
        """Declare the matrices A and B for a projection, if any adapter has tensors for it."""
        found = lora_sources(self._adapters, sources, rows_by_name)
        if not found:
            return None
        names = [name for rows in rows_by_name for name in rows]
        for name in names:
            self._undeclared.pop(f"{name}.lora_a", None)
            self._undeclared.pop(f"{name}.lora_b", None)
        a_source, b_sources = found
        return self._add_matrix([a_source], beside), self._add_matrix(b_sources, beside)

    def _add_matrix(self, sources: list[MatrixSource], beside: str = "") -> Matrix:
        """Register a matrix. It goes to the device that holds its first tensor, or the tensor named by `beside`."""
        tensors = [(source.format, source.n_rows) for source in sources]
        has_scale_or_bias = any(source.scale or source.bias for source in sources)
        matrix = Matrix(self.facts, sources[0].columns.n_selected, tensors, has_scale_or_bias)
        if self.shard.holds(beside or sources[0].weight.name):
            self._matrices[matrix] = sources
        else:
            self._other_devices_matrices[matrix] = sources
        return matrix

    # These are for the runtime, once everything is declared.

    def holds(self, matrix: Matrix) -> bool:
        """Return whether this device loads a declared matrix."""
        return matrix in self._matrices

    def is_offloaded(self, matrix: Matrix) -> bool:
        """Return whether this is a card that has a declared table or projection's matrix in host memory."""
        return self.shard.leaves_to_host(self.name_of(matrix))

    def sources_of(self, matrix: Matrix) -> list[MatrixSource]:
        """Return the file's tensors that fill a declared matrix."""
        return self._matrices.get(matrix) or self._other_devices_matrices[matrix]

    def name_of(self, matrix: Matrix) -> str:
        """Return the name of a declared matrix's first tensor, which decides where the matrix goes."""
        return self.sources_of(matrix)[0].weight.name

    @cached_property
    def tensor_groups(self) -> list[tuple[str, ...]]:
        """The names of all tensors that can go to host memory, in the groups that can only go together.

        A group is an embedding table, the tensors that are stacked into one matmul, or a layer's routed experts.
        """
        groups: dict[str | int | None, dict[str, None]] = defaultdict(dict)
        for matrix in (*self.tables, *(projection.matrix for projection in self.projections)):
            name = self.name_of(matrix)
            group = groups[layer_of(name) if belongs_to_experts(name) else name]
            group.update(dict.fromkeys(source.weight.name for source in self.sources_of(matrix)))
        for name in filter(belongs_to_experts, self.file.tensors):
            if layer_of(name) in groups:  # The experts of a draft head have no group, and stay with it.
                groups[layer_of(name)][name] = None
        return [tuple(group) for group in groups.values()]

    @property
    def matrix_tensors(self) -> list[TensorInfo]:
        """The file's tensors that fill this device's matrices."""
        return [source.weight for sources in self._matrices.values() for source in sources]

    @property
    def buffers(self) -> list[Buffer]:
        matrix_buffers = [buffer for matrix in self._matrices for buffer in matrix.buffers]
        return matrix_buffers + [buffer for buffer, _ in self._vectors]

    @property
    def nbytes(self) -> int:
        """The device memory that the weights need. Mapped ones need none."""
        return footprint(self.buffers)

    def _allocate(self, device: Device, pinned: Sequence[tuple[Device, Sequence[Buffer]]], purpose: str) -> None:
        allocated: set[Buffer] = set()
        for card, buffers in pinned:
            refused = device.allocate_pinned(buffers, card)
            allocated |= set(buffers) - set(refused)
            if refused:
                note(
                    f"the driver of {card.hardware.name} would not pin {format_bytes(footprint(refused))} of the "
                    "weights in host memory, so those reach the card more slowly"
                )
        device.allocate([buffer for buffer in self.buffers if buffer not in allocated], purpose)

    @file_errors()
    def upload(self, device: Device, pinned: Sequence[tuple[Device, Sequence[Buffer]]] = ()) -> None:
        """Allocate all declared buffers on the device, and fill them from the file.

        On a host, `pinned` pairs each card with the buffers that it will copy from.
        """
        purpose = f"the model {self.file.path.name}"
        device.require_memory(self.nbytes, purpose, "no context fits; use a smaller quantization of the model")
        self._allocate(device, pinned, purpose)
        for buffer, read in self._vectors:
            device.write(buffer, read().astype(np.float32))
        self.mapped.attach()
        staging = allocate_staging(device, self._matrices)
        upload_matrices(device, self._matrices, staging)
        self.file.check_unchanged()
        for adapter in self._adapters:
            adapter.file.check_unchanged()
        check_finite(device, self._matrices, staging)
        self.is_loaded = True
        if self.mapped.lacks_memory:
            mapped = format_bytes(self.mapped.nbytes)
            total = format_bytes(self.nbytes + self.mapped.nbytes)
            note(f"{mapped} of the CPU's {total} of weights do not fit in memory, and stay mapped from the file")


def _without_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Drop leading dimensions of 1, as llama.cpp's tools do."""
    while len(shape) > 1 and shape[0] == 1:
        shape = shape[1:]
    return tuple(shape)
