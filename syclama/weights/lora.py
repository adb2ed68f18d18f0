"""Lays out LoRA adapters as two thin matrices beside the adapted one, which stays quantized: y = W x + B (A x).

One projection may have several tensors (Q, K and V, say), and several adapters may adapt each. All of their A matrices
are stacked into one, and each tensor's B matrices are set side by side. So LoRA always adds two matmuls.
In this file, "rank" is LoRA's inner dimension and never a process. A `MatrixSource` is one tensor of the projection,
with the rows and columns of it that this device loads.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dequant import FORMATS
from gguf_io import TensorInfo
from graphs.rows import ROW_STEP
from sycl_backend import Error, round_up
from syclama.weights.adjusted import Adapter
from syclama.weights.derived import DerivedTensor, dequantize
from syclama.weights.selection import Selection
from syclama.weights.source import MatrixSource


class _Update(NamedTuple):
    """One adapter's update to one tensor. It adds scale * b @ a to `rows` of the projection's tensor `source_index`."""

    source_index: int
    rows: range
    a: TensorInfo
    b: TensorInfo
    scale: float

    @property
    def rank(self) -> int:
        return self.b.shape[-1]


def lora_sources(
    adapters: Sequence[Adapter], sources: Sequence[MatrixSource], rows_by_name: Sequence[Mapping[str, range]]
) -> tuple[MatrixSource, list[MatrixSource]] | None:
    """Return the stacked A, and one B for each of a projection's `sources`. Return None if nothing adapts them.

    For each source, `rows_by_name` has the names that an adapter may use for it, and the rows that each name covers.
    An adapter may name `attn_q`, for example, where the model's file has a fused `attn_qkv`.
    """
    updates = []
    for index, source in enumerate(sources):
        updates += _find_updates(adapters, index, source, rows_by_name[index])
    if not updates:
        return None

    # Each update gets its own slice of the stacked rank dimension.
    rank_slices = []
    total_rank = 0
    for update in updates:
        rank_slices.append(slice(total_rank, total_rank + update.rank))
        total_rank += update.rank
    padded_rank = round_up(total_rank, ROW_STEP)
    n_experts = sources[0].n_experts
    a_shape = (n_experts, padded_rank, sources[0].columns.total)

    def stack_a() -> np.ndarray:
        values = np.zeros(a_shape, np.float32)
        for update, ranks in zip(updates, rank_slices, strict=True):
            values[:, ranks] = dequantize(update.a)
        return values

    def join_b(source_index: int, shape: tuple[int, ...]) -> np.ndarray:
        values = np.zeros(shape, np.float32)
        for update, ranks in zip(updates, rank_slices, strict=True):
            if update.source_index == source_index:
                values[:, update.rows.start : update.rows.stop, ranks] = update.scale * dequantize(update.b)
        return values

    # Under tensor parallelism, A is sharded by the columns of W, and B by its rows.
    all_ranks = Selection.of(padded_rank)
    origin = updates[0].a
    a = DerivedTensor(origin, a_shape, stack_a)
    a_source = MatrixSource(a, FORMATS[a.type], n_experts, all_ranks, sources[0].columns)
    b_sources = []
    for index, source in enumerate(sources):
        b_shape = (n_experts, source.rows.total, padded_rank)
        b = DerivedTensor(origin, b_shape, partial(join_b, index, b_shape))
        b.name = f"{source.weight.name}.lora_b"
        b_sources.append(MatrixSource(b, FORMATS[b.type], n_experts, source.rows, all_ranks))
    return a_source, b_sources


def _find_updates(
    adapters: Sequence[Adapter], source_index: int, source: MatrixSource, rows_by_name: Mapping[str, range]
) -> list[_Update]:
    expert_axis = (source.n_experts,) if source.n_experts > 1 else ()
    updates = []
    for name, rows in rows_by_name.items():
        for adapter in adapters:
            a = adapter.file.tensors.get(f"{name}.lora_a")
            b = adapter.file.tensors.get(f"{name}.lora_b")
            if a is None and b is None:
                continue
            rank = b.shape[-1] if b else 0
            a_shape = (*expert_axis, rank, source.columns.total)
            b_shape = (*expert_axis, len(rows), rank)
            if a is None or b is None or a.shape != a_shape or b.shape != b_shape:
                raise Error(
                    f"{adapter.file.path}: its tensors for {name} do not suit this model; it was made for another"
                )
            scale = adapter.scale * (adapter.alpha / rank if adapter.alpha else 1)
            updates.append(_Update(source_index, rows, a, b, scale))
    return updates
