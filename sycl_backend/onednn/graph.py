"""Describes scaled dot-product attention (SDPA) to oneDNN's Graph API. Nothing here needs a device.

oneDNN divides a graph of operations into partitions, and compiles each partition as a whole. Attention can run as a
fused kernel only if the graph becomes one partition.
"""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from sycl_backend.onednn.library import library

# These numbers are the values of enums in dnnl_graph_types.h.
_ENGINE_KINDS = {"cpu": 1, "gpu": 2}
_DATA_TYPES = {"f16": 1, "f32": 3}
_OP_ADD = 2
_OP_MATMUL = 39
_OP_MULTIPLY = 46
_OP_SOFTMAX = 64
_OP_TANH = 75
_ATTR_AXIS = 48
_ATTR_TRANSPOSE_B = 102
_ATTR_MODE = 132
_LAYOUT_STRIDED = 2
_PROPERTY_UNDEFINED = 0
_POLICY_FUSION = 1


class Tensor(NamedTuple):
    """A dense, row-major tensor whose `type` is "f16" or "f32"."""

    type: str
    dims: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return prod(self.dims) * (2 if self.type == "f16" else 4)


class Operation(NamedTuple):
    """One node of the graph. Its inputs and outputs are keys of `SdpaShape.tensors`."""

    kind: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class SdpaShape:
    """Grouped-query attention over dense tensors, with an additive mask. It also returns the log-sum-exp."""

    type: str
    n_kv_heads: int
    group: int
    """The number of query heads for each KV head."""
    n_queries: int
    n_keys: int
    head_dim: int
    head_dim_v: int
    head_masks: bool = False
    """Each head has an f32 mask of its own, which can hold a bias. Otherwise all heads share one mask of `type`."""
    softcap: bool = False
    """Scores become cap * tanh(score), so the tensor "scale" must already be divided by the cap."""

    @property
    def tensors(self) -> dict[str, Tensor]:
        """All tensors of the graph, by name. The axes are [1][KV head][query head in its group][token][channel]."""
        rows = (1, self.n_kv_heads, self.group, self.n_queries)
        keys = (1, self.n_kv_heads, 1, self.n_keys)
        scores = Tensor("f32", (*rows, self.n_keys))
        return {
            "q": Tensor(self.type, (*rows, self.head_dim)),
            "k": Tensor(self.type, (*keys, self.head_dim)),
            "v": Tensor(self.type, (*keys, self.head_dim_v)),
            "scale": Tensor("f32", (1,)),
            "cap": Tensor("f32", (1,)),
            "mask": scores if self.head_masks else Tensor(self.type, (1, 1, 1, self.n_queries, self.n_keys)),
            "out": Tensor(self.type, (*rows, self.head_dim_v)),
            "lse": Tensor("f32", (*rows, 1)),
            "weights": Tensor(self.type, scores.dims),
            "products": scores,
            "scaled": scores,
            "tanh": scores,
            "capped": scores,
            "masked": scores,
        }

    @property
    def operations(self) -> list[Operation]:
        operations = [
            Operation(_OP_MATMUL, ("q", "k"), ("products",)),
            Operation(_OP_MULTIPLY, ("products", "scale"), ("scaled",)),
        ]
        scores = "scaled"
        if self.softcap:
            operations.append(Operation(_OP_TANH, ("scaled",), ("tanh",)))
            operations.append(Operation(_OP_MULTIPLY, ("tanh", "cap"), ("capped",)))
            scores = "capped"
        operations.append(Operation(_OP_ADD, (scores, "mask"), ("masked",)))
        operations.append(Operation(_OP_SOFTMAX, ("masked",), ("weights", "lse")))
        operations.append(Operation(_OP_MATMUL, ("weights", "v"), ("out",)))
        return operations


@dataclass(frozen=True)
class Partition:
    """A part of the graph that oneDNN compiles as a whole, with the names of the tensors that enter and leave it."""

    handle: Any
    supported: bool
    inputs: list[str]
    outputs: list[str]


def logical_tensors(shape: SdpaShape) -> dict[str, Any]:
    """Describe each tensor in oneDNN's terms. A tensor's id is its index in `shape.tensors`."""
    dnnl = library()
    described = {}
    for tensor_id, (name, tensor) in enumerate(shape.tensors.items()):
        described[name] = dnnl.ffi.new("logical_tensor *")
        dnnl.call(
            "graph_logical_tensor_init_with_dims",
            described[name],
            tensor_id,
            _DATA_TYPES[tensor.type],
            len(tensor.dims),
            tensor.dims,
            _LAYOUT_STRIDED,
            _PROPERTY_UNDEFINED,
        )
    return described


def _create_op(op_id: int, operation: Operation, tensors: dict[str, Any]) -> Any:
    dnnl = library()
    op = dnnl.create("graph_op", op_id, operation.kind, operation.outputs[0].encode())
    if operation.inputs == ("q", "k"):
        dnnl.call("graph_op_set_attr_bool", op, _ATTR_TRANSPOSE_B, [1], 1)
    if operation.kind == _OP_SOFTMAX:
        dnnl.call("graph_op_set_attr_s64", op, _ATTR_AXIS, [-1], 1)
        # A row that is wholly masked then gives zeros, and not NaN.
        mode = b"inf_as_zero"
        dnnl.call("graph_op_set_attr_str", op, _ATTR_MODE, mode, len(mode))
    for name in operation.inputs:
        dnnl.call("graph_op_add_input", op, tensors[name])
    for name in operation.outputs:
        dnnl.call("graph_op_add_output", op, tensors[name])
    return op


def partition(shape: SdpaShape, engine_kind: str) -> list[Partition]:
    """Build the graph, and ask oneDNN how it would divide it on a "cpu" or a "gpu"."""
    dnnl = library()
    tensors = logical_tensors(shape)
    graph = dnnl.create("graph_graph", _ENGINE_KINDS[engine_kind])
    for op_id, operation in enumerate(shape.operations):
        op = _create_op(op_id, operation, tensors)
        dnnl.call("graph_add_op", graph, op)
    dnnl.call("graph_graph_finalize", graph)
    dnnl.call("graph_graph_filter", graph, _POLICY_FUSION)
    # get_partitions writes all partitions, whatever length it is told.
    handles = dnnl.ffi.new("void *[]", dnnl.get("graph_graph_get_partition_num", "size_t", graph))
    dnnl.call("graph_graph_get_partitions", graph, len(handles), handles)
    return [_describe_partition(dnnl.take_ownership("graph_partition", handle), list(tensors)) for handle in handles]


def _port_names(handle: Any, side: str, tensor_names: list[str]) -> list[str]:
    """Name the tensors on one side, "input" or "output", of a partition."""
    dnnl = library()
    ports = dnnl.ffi.new("logical_tensor[]", dnnl.get(f"graph_partition_get_{side}_ports_num", "size_t", handle))
    dnnl.call(f"graph_partition_get_{side}_ports", handle, len(ports), ports)
    return [tensor_names[port.id] for port in ports]


def _describe_partition(handle: Any, tensor_names: list[str]) -> Partition:
    return Partition(
        handle=handle,
        supported=bool(library().get("graph_partition_is_supported", "uint8_t", handle)),
        inputs=_port_names(handle, "input", tensor_names),
        outputs=_port_names(handle, "output", tensor_names),
    )
