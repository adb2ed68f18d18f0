"""The weights of a CPU that stay in the model's file, so that a model may be larger than the host's memory.

A *resident* matrix is read into memory, repacked and checked while the model loads. A *mapped* one is not read until a
kernel needs it. It takes only the system's page cache, which drops what was not used lately.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from gguf_io import GGUFFile, TensorInfo
from graphs.matmul import Matrix
from graphs.rows import ROW_STEP
from sycl_backend import MappedBuffer
from sycl_backend.memory import wrap_memory
from syclama.files import file_errors
from syclama.weights.adjusted import AdjustedFile
from syclama.weights.derived import DerivedTensor
from syclama.weights.selection import Selection
from syclama.weights.source import MatrixSource, not_finite_error
from syclama.weights.upload import Matrices


class MappedWeights:
    """Decides which of one device's `matrices` are mapped, until they are loaded, and then guards their files."""

    def __init__(self, matrices: Matrices, is_possible: bool) -> None:
        """`matrices` may still grow. Unless mapping `is_possible` on the device, all of them stay resident."""
        self._matrices = matrices
        self._is_possible = is_possible
        self.tables: set[Matrix] = set()  # Rows are only looked up in these, and no matmul reads them.
        self.lacks_memory = False  # Some weights are mapped only because they do not fit.
        self._damage = np.zeros(1, np.uint64)
        self._damage_buffer = wrap_memory(self._damage.ctypes.data, self._damage.nbytes, self._damage)
        self._one_tensor_per_file: list[TensorInfo] = []

    def keep(self, matrix: Matrix) -> None:
        """Map a declared matrix however much memory is free, if it can be mapped. That suits a huge lookup table."""
        if self._can_map(matrix):
            matrix.keep_in_file(self._damage_buffer)

    def keep_all(self) -> None:
        for matrix in self._matrices:
            self.keep(matrix)

    def keep_more(self, nbytes: int) -> None:
        """Map `nbytes` more, or as many as can be. The matrices of which a token reads least go first."""
        # The last layers go first, since their routers tend to favour a few experts, which the page cache then holds.
        last_first = reversed(list(self._matrices))
        for matrix in sorted(last_first, key=self._rank):
            if nbytes > 0 and self._can_map(matrix):
                self.keep(matrix)
                self.lacks_memory = True
                nbytes -= _slab_bytes(matrix)

    def _rank(self, matrix: Matrix) -> int:
        if matrix in self.tables:
            return 0
        return 1 if self._matrices[matrix][0].n_experts > 1 else 2

    def _can_map(self, matrix: Matrix) -> bool:
        if not self._is_possible or matrix not in self._matrices or matrix.is_mapped or matrix.columns % ROW_STEP:
            return False
        sources = self._matrices[matrix]
        needs_padding = matrix not in self.tables and any(source.n_rows % ROW_STEP for source in sources)
        return not needs_padding and all(map(_is_as_in_file, sources))

    @property
    def nbytes(self) -> int:
        return sum(_slab_bytes(matrix) for matrix in self._matrices if matrix.is_mapped)

    @property
    def names(self) -> set[str]:
        """The names of the tensors that are mapped."""
        return {tensor.name for _, _, tensor in self._tensors()}

    @property
    def more_bytes(self) -> int:
        """The bytes of resident weights that could still be mapped."""
        return sum(_slab_bytes(matrix) for matrix in self._matrices if self._can_map(matrix))

    def attach(self) -> None:
        """Point the mapped matrices at their files, and settle the choice. No weight is read."""
        self._is_possible = False
        for matrix, buffer, tensor in self._tensors():
            buffer.attach(tensor.data, tensor.file_in_use)
            if matrix in self.tables:
                tensor.advise_random_reads()
        self._one_tensor_per_file = list({tensor.path: tensor for _, _, tensor in self._tensors()}.values())

    def _tensors(self) -> Iterator[tuple[Matrix, MappedBuffer, TensorInfo]]:
        for matrix, sources in self._matrices.items():
            if matrix.is_mapped:
                for slab, source in zip(matrix.slabs, sources, strict=True):
                    assert isinstance(slab.buffer, MappedBuffer)
                    yield matrix, slab.buffer, source.weight

    @property
    def is_attached(self) -> bool:
        """Whether kernels read any weights from a file."""
        return bool(self._one_tensor_per_file)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Guard a batch. Raise if a file has changed before it, or if its kernels have met NaN or infinity."""
        with file_errors(), ExitStack() as files:
            for tensor in self._one_tensor_per_file:
                files.enter_context(tensor.file_in_use())
            yield
        if address := int(self._damage[0]):
            for _, buffer, tensor in self._tensors():
                if 0 <= address - buffer.address < buffer.nbytes:
                    raise not_finite_error(tensor.path, tensor.name)


def load_mode_of(file: GGUFFile) -> str:
    """Return the `--load-mode` that the file was opened with."""
    mode = file.keywords["load_mode"] if isinstance(file, AdjustedFile) else None
    return str(mode or "auto")


def _slab_bytes(matrix: Matrix) -> int:
    return sum(slab.buffer.nbytes for slab in matrix.slabs)


def _is_as_in_file(source: MatrixSource) -> bool:
    """Say whether the device takes a tensor of the file whole, and in the file's order."""
    return not isinstance(source.weight, DerivedTensor) and _is_in_order(source.rows) and _is_in_order(source.columns)


def _is_in_order(selection: Selection) -> bool:
    starts = [span.start for span in selection.ranges]
    return selection.is_all and starts == sorted(starts)
