"""A model's weights. An architecture declares them from the file's header, and they are sized before any is read."""

import numpy as np

from dequant import FORMATS, Format
from gguf_io import GGUFFile, TensorInfo
from graphs.matmul import Matrix
from graphs.matmul.matrix import STAGING_BYTES
from sycl_backend import Buffer, Device, DeviceFacts, Error, footprint

_VECTOR_TYPES = {"f32": np.float32, "f16": np.float16}


class Weights:
    def __init__(self, file: GGUFFile, facts: DeviceFacts) -> None:
        self.file, self._facts = file, facts
        self._matrices: list[tuple[Matrix, list[TensorInfo]]] = []
        self._vectors: list[tuple[Buffer, TensorInfo | np.ndarray]] = []
        self._unused = dict.fromkeys(file.tensors)

    def fault(self, message: str) -> Error:
        return Error(f"{self.file.path}: {message}")

    def tensor(self, name: str, shape: tuple[int, ...] | None = None) -> TensorInfo:
        if name not in self.file.tensors:
            raise self.fault(f"the tensor {name} is missing")
        tensor = self.file.tensors[name]
        if shape is not None and tuple(tensor.shape) != shape:
            raise self.fault(f"the tensor {name} has shape {tuple(tensor.shape)}, where the metadata implies {shape}")
        self._unused.pop(name, None)
        return tensor

    def _format(self, tensor: TensorInfo) -> Format:
        if tensor.type not in FORMATS:
            raise self.fault(f"the tensor {tensor.name} has type {tensor.type}; supported are {', '.join(FORMATS)}")
        return FORMATS[tensor.type]

    def matrix(self, columns: int, rows: dict[str, int]) -> Matrix:
        """The tensors named in `rows`, which all multiply the same input."""
        tensors = [self.tensor(name, (count, columns)) for name, count in rows.items()]
        matrix = Matrix(self._facts, columns, [(self._format(tensor), tensor.shape[0]) for tensor in tensors])
        self._matrices.append((matrix, tensors))
        return matrix

    def _vector_tensor(self, name: str, size: int) -> TensorInfo:
        if (tensor := self.tensor(name, (size,))).type not in _VECTOR_TYPES:
            raise self.fault(f"the tensor {name} has type {tensor.type}, and must be f32 or f16")
        return tensor

    def vector(self, name: str, size: int) -> Buffer:
        self._vectors.append((Buffer(4 * size), self._vector_tensor(name, size)))
        return self._vectors[-1][0]

    def values(self, name: str, size: int) -> np.ndarray:
        """A small tensor that the host needs."""
        return _floats(self._vector_tensor(name, size))

    def constant(self, values: np.ndarray) -> Buffer:
        self._vectors.append((Buffer(4 * values.size), values.astype(np.float32)))
        return self._vectors[-1][0]

    def check_all_used(self) -> None:
        """A tensor that nothing reads, such as a bias, means that the results would be wrong."""
        for name in self._unused:
            raise self.fault(f"the tensor {name} belongs to a variant of this architecture that is not supported")

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for matrix, _ in self._matrices for buffer in matrix.buffers] + [b for b, _ in self._vectors]

    @property
    def formats(self) -> list[Format]:
        return list(dict.fromkeys(slab.format for matrix, _ in self._matrices for slab in matrix.slabs))

    @property
    def nbytes(self) -> int:
        return footprint(self.buffers)

    def upload(self, device: Device) -> None:
        purpose = f"the model {self.file.path.name}"
        device.require_memory(self.nbytes, purpose, "no context fits; use a smaller quantization of the model")
        device.allocate(self.buffers, purpose)
        for buffer, source in self._vectors:
            device.write(buffer, source if isinstance(source, np.ndarray) else _floats(source))
        least = max(matrix.staging_bytes() for matrix, _ in self._matrices)
        staging = device.buffer(max(least, min(STAGING_BYTES, device.facts.max_allocation_bytes)))
        for matrix, tensors in self._matrices:
            for index, tensor in enumerate(tensors):
                matrix.upload(device, index, tensor.data, staging, tensor.release)
        device.wait()


def _floats(tensor: TensorInfo) -> np.ndarray:
    return tensor.data.view(_VECTOR_TYPES[tensor.type]).astype(np.float32)
