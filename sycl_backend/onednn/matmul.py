"""oneDNN's matmul primitive: describing one without a device, creating it, and calling it on a device's own queue."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

from sycl_backend.device import Device
from sycl_backend.errors import Error
from sycl_backend.memory import Place, format_bytes
from sycl_backend.onednn.engine import engine_and_stream
from sycl_backend.onednn.library import Library, library

TYPE_BITS = {"f32": 32, "f16": 16, "s8": 8, "s4": 4}
_TYPES = {"f16": 1, "f32": 3, "s8": 5, "s4": 11}
_INPUTS, _WEIGHTS, _SCALES_OF, _FIRST_POST_OPERAND = 1, 33, 4096, 32768 | 2
_PORTS = {
    "inputs": _INPUTS,
    "input_scales": _SCALES_OF | _INPUTS,
    "weights": _WEIGHTS,
    "weight_scales": _SCALES_OF | _WEIGHTS,
    "factors": _FIRST_POST_OPERAND,
    "results": 17,
    "scratchpad": 80,
}
_STRICT_MATH, _F16_MATH, _USER_SCRATCHPAD, _MULTIPLY = 0, 2, 1, 0x1FFF1
_IMPLEMENTATION, _SCRATCHPAD = 8, 136
_REMEMBERED_PRIMITIVES = 256
_REMEDY = "set SYCLAMA_MATMUL=own"


class _Tensor(NamedTuple):
    type: str
    dims: tuple[int, int]
    strides: tuple[int, int]


@dataclass(frozen=True)
class MatmulShape:
    """`batch` products, one after another in memory, of [token][column] inputs and [row][column] weights.

    Integers have a scale for each `group` columns: FP16 and [token][group] for inputs, and [group][row] for weights.
    """

    batch: int
    n_tokens: int
    n_rows: int
    columns: int
    result_stride: int  # of the f32 results, which are [token][row]
    input_type: str
    weight_type: str
    group: int = 0
    scale_type: str = ""  # of the weights
    by_column: bool = False  # the weights are [column][row]
    factors: bool = False  # each token's results are multiplied by an f32 of its own
    adds: bool = False  # and then added to what is there

    def __str__(self) -> str:
        sizes = f"{self.batch} x {self.n_tokens} x {self.columns} x {self.n_rows}"
        return f"{self.input_type} by {self.weight_type} matmul of {sizes}"

    @property
    def tensors(self) -> dict[str, _Tensor]:
        m, n, k = self.n_tokens, self.n_rows, self.columns
        tensors = {
            "inputs": _Tensor(self.input_type, (m, k), (k, 1)),
            "weights": _Tensor(self.weight_type, (k, n), (n, 1) if self.by_column else (1, k)),
            "results": _Tensor("f32", (m, n), (self.result_stride, 1)),
        }
        if self.group:
            tensors["weight_scales"] = _Tensor(self.scale_type, (k // self.group, n), (n, 1))
        if self.input_type == "s8":
            tensors["input_scales"] = _Tensor("f16", (m, k // self.group), (k // self.group, 1))
        if self.factors:
            tensors["factors"] = _Tensor("f32", (m, 1), (1, 1))
        return tensors


@cache
def _library() -> Library:
    return library().advising(_REMEDY)


def _describe(tensor: _Tensor, batch: int) -> Any:
    dims, strides = list(tensor.dims), list(tensor.strides)
    if batch > 1:
        dims, strides = [batch, *dims], [max(size * step for size, step in zip(dims, strides, strict=True)), *strides]
    return _library().create("memory_desc", len(dims), dims, _TYPES[tensor.type], strides, how="_with_strides")


class MatmulPrimitive:
    def __init__(self, device: Device, shape: MatmulShape) -> None:
        dnnl, self._shape = _library(), shape
        self._engine, self.stream = engine_and_stream(device)
        self._layouts = layouts = {name: _describe(tensor, shape.batch) for name, tensor in shape.tensors.items()}
        operands = layouts["inputs"], layouts["weights"], dnnl.ffi.NULL, layouts["results"]
        self._plan = dnnl.create("matmul_primitive_desc", self._engine, *operands, self._attributes())
        name = dnnl.ffi.new("char **")
        dnnl.call("primitive_desc_query", self._plan, _IMPLEMENTATION, 0, name)
        self.implementation: str = dnnl.ffi.string(name[0]).decode()
        # Its other GPU implementations are the reference, and a wrapper that may hide the reference.
        if device.hardware.kind == "gpu" and not self.implementation.startswith("jit:"):
            raise Error(f"on {device.hardware.name}, oneDNN has only {self.implementation} for the {shape}; {_REMEDY}")
        pad = dnnl.ask("primitive_desc_query_md", self._plan, _SCRATCHPAD, 0)
        self.scratchpad_bytes: int = dnnl.ask("memory_desc_get_size", pad)
        if self.scratchpad_bytes:
            layouts["scratchpad"] = pad
        self.handle = dnnl.create("primitive", self._plan)

    def _attributes(self) -> Any:
        dnnl, shape = _library(), self._shape
        attributes, after = dnnl.create("primitive_attr"), dnnl.create("post_ops")
        dnnl.call("primitive_attr_set_scratchpad_mode", attributes, _USER_SCRATCHPAD)
        # Without this a GPU may add partial sums in any order, and a prompt's logits would vary from run to run.
        dnnl.call("primitive_attr_set_deterministic", attributes, 1)
        every_axis = 7 if shape.batch > 1 else 3
        if shape.group:
            scales = every_axis, 2, [shape.group, 1], _TYPES[shape.scale_type]
            dnnl.call("primitive_attr_set_scales", attributes, _WEIGHTS, *scales)
        if shape.input_type == "s8":
            dnnl.call("primitive_attr_set_scales", attributes, _INPUTS, every_axis, 2, [1, shape.group], _TYPES["f16"])
        elif shape.group:  # integer weights are to be opened to the inputs' type
            mode = _F16_MATH if shape.input_type == "f16" else _STRICT_MATH
            dnnl.call("primitive_attr_set_fpmath_mode_v2", attributes, mode, 1)
        if shape.factors:
            dnnl.call("post_ops_append_binary", after, _MULTIPLY, self._layouts["factors"])
        if shape.adds:
            dnnl.call("post_ops_append_sum", after, 1.0, 0, 0)
        dnnl.call("primitive_attr_set_post_ops", attributes, after)
        return attributes

    def memories(self, places: Mapping[str, Place]) -> dict[int, Any]:
        dnnl = _library()
        return {
            _PORTS[name]: dnnl.create("memory", layout, self._engine, dnnl.pointer(places[name].at(0).address))
            for name, layout in self._layouts.items()
        }


@lru_cache(maxsize=_REMEMBERED_PRIMITIVES)
def matmul_primitive(device: Device, shape: MatmulShape) -> MatmulPrimitive:
    return MatmulPrimitive(device, shape)


class MatmulCall:
    """A host step's action. Its arguments are the shape's `tensors`, and a `scratchpad` of `scratchpad_bytes`."""

    def __init__(self, shape: MatmulShape, scratchpad_bytes: int) -> None:
        self.shape, self.scratchpad_bytes = shape, scratchpad_bytes
        self._bound_to: Mapping[str, Place] | None = None

    def primitive(self, device: Device) -> MatmulPrimitive:
        primitive = matmul_primitive(device, self.shape)
        if primitive.scratchpad_bytes > self.scratchpad_bytes:
            raise Error(
                f"oneDNN wants {format_bytes(primitive.scratchpad_bytes)} of scratch for the {self.shape}, where "
                f"{format_bytes(self.scratchpad_bytes)} was planned; {_REMEDY}"
            )
        return primitive

    def _bind(self, device: Device, places: Mapping[str, Place]) -> None:
        self._primitive = self.primitive(device)
        self._memories = self._primitive.memories(places)
        self._arguments = _library().ffi.new("exec_arg[]", list(self._memories.items()))
        self._bound_to = places

    def __call__(self, device: Device, places: Mapping[str, Place]) -> None:
        if places is not self._bound_to:  # a replay passes the same mapping each time
            self._bind(device, places)
        dnnl, stream = _library(), self._primitive.stream
        # A GPU's queue keeps the order. On a CPU oneDNN runs on the host, beside the queue.
        waits = device.hardware.kind == "cpu" or device.profile
        if waits:
            device.wait()
        began = time.perf_counter()
        dnnl.call("primitive_execute", self._primitive.handle, stream, len(self._arguments), self._arguments)
        if waits:
            dnnl.call("stream_wait", stream)
        if device.profile:
            device.profile.seconds["oneDNN matmul"] += time.perf_counter() - began
