"""The SDPA graph, and the partitions that oneDNN divides it into. Neither needs a device."""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from sycl_backend.onednn.library import library

_ENGINE_KINDS = {"cpu": 1, "gpu": 2}
_DATA_TYPES = {"f16": 1, "f32": 3}
_ADD, _MATMUL, _MULTIPLY, _SOFTMAX, _TANH = 2, 39, 46, 64, 75
_AXIS, _TRANSPOSE_B, _MODE = 48, 102, 132
_STRIDED, _FUSION_POLICY = 2, 1


class Tensor(NamedTuple):
    type: str
    dims: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return prod(self.dims) * (2 if self.type == "f16" else 4)


@dataclass(frozen=True)
class SdpaShape:
    """Grouped-query attention over dense tensors, with an additive mask, that also returns its log-sum-exp."""

    type: str
    n_kv_heads: int
    group: int
    n_queries: int
    n_keys: int
    head_dim: int
    head_dim_v: int
    head_masks: bool = False  # each head has an f32 mask of its own, for a bias; otherwise all share one of `type`
    softcap: bool = False  # scores become cap * tanh(score), so `scale` must already be divided by the cap

    @property
    def tensors(self) -> dict[str, Tensor]:
        rows, keys = (1, self.n_kv_heads, self.group, self.n_queries), (1, self.n_kv_heads, 1, self.n_keys)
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
            **dict.fromkeys(("products", "scaled", "squashed", "capped", "masked"), scores),
        }

    @property
    def operations(self) -> list[tuple[int, tuple[str, ...], tuple[str, ...]]]:
        capping = [(_TANH, ("scaled",), ("squashed",)), (_MULTIPLY, ("squashed", "cap"), ("capped",))]
        return [
            (_MATMUL, ("q", "k"), ("products",)),
            (_MULTIPLY, ("products", "scale"), ("scaled",)),
            *(capping if self.softcap else []),
            (_ADD, ("capped" if self.softcap else "scaled", "mask"), ("masked",)),
            (_SOFTMAX, ("masked",), ("weights", "lse")),
            (_MATMUL, ("weights", "v"), ("out",)),
        ]


@dataclass(frozen=True)
class Partition:
    handle: Any
    supported: bool
    inputs: list[str]
    outputs: list[str]


def logical_tensors(shape: SdpaShape) -> dict[str, Any]:
    dnnl = library()
    logical = {name: dnnl.ffi.new("logical_tensor *") for name in shape.tensors}
    for number, (name, (kind, dims)) in enumerate(shape.tensors.items()):
        dnnl.call(
            "graph_logical_tensor_init_with_dims",
            logical[name],
            number,
            _DATA_TYPES[kind],
            len(dims),
            dims,
            _STRIDED,
            0,
        )
    return logical


def partition(shape: SdpaShape, engine_kind: str) -> list[Partition]:
    dnnl, logical = library(), logical_tensors(shape)
    graph = dnnl.create("graph_graph", _ENGINE_KINDS[engine_kind])
    for number, (kind, inputs, outputs) in enumerate(shape.operations):
        op = dnnl.create("graph_op", number, kind, outputs[0].encode())
        if outputs == ("products",):
            dnnl.call("graph_op_set_attr_bool", op, _TRANSPOSE_B, [1], 1)
        if kind == _SOFTMAX:
            dnnl.call("graph_op_set_attr_s64", op, _AXIS, [-1], 1)
            dnnl.call("graph_op_set_attr_str", op, _MODE, b"inf_as_zero", len(b"inf_as_zero"))
        for side, names in (("input", inputs), ("output", outputs)):
            for name in names:
                dnnl.call(f"graph_op_add_{side}", op, logical[name])
        dnnl.call("graph_add_op", graph, op)
    dnnl.call("graph_graph_finalize", graph)
    dnnl.call("graph_graph_filter", graph, _FUSION_POLICY)
    # get_partitions writes them all, whatever length it is told.
    handles = dnnl.ffi.new("void *[]", dnnl.get("graph_graph_get_partition_num", "size_t", graph))
    dnnl.call("graph_graph_get_partitions", graph, len(handles), handles)
    return [_describe(dnnl.own("graph_partition", handle), list(logical)) for handle in handles]


def _describe(handle: Any, names: list[str]) -> Partition:
    dnnl, sides = library(), []
    for side in ("input", "output"):
        ports = dnnl.ffi.new("logical_tensor[]", dnnl.get(f"graph_partition_get_{side}_ports_num", "size_t", handle))
        dnnl.call(f"graph_partition_get_{side}_ports", handle, len(ports), ports)
        sides.append([names[port.id] for port in ports])
    return Partition(handle, bool(dnnl.get("graph_partition_is_supported", "uint8_t", handle)), *sides)
