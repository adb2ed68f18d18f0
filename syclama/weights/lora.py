"""LoRA adapters as two thin matrices beside each adapted one, which stays as it is quantized."""

from collections.abc import Mapping, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from dequant import FORMATS
from gguf_io import TensorInfo
from graphs.rows import ROW_STEP
from sycl_backend import Error, round_up
from syclama.weights.adjusted import Adapter
from syclama.weights.derived import Derived, dequantized
from syclama.weights.source import MatrixSource


class _Pair(NamedTuple):
    """It adds `factor` * b @ a to some rows of a tensor."""

    source: int
    first_row: int
    a: TensorInfo
    b: TensorInfo
    factor: float


def _pairs(adapters: Sequence[Adapter], index: int, source: MatrixSource, parts: Mapping[str, range]) -> list[_Pair]:
    pairs, experts, columns = [], (source.n_experts,) * (source.n_experts > 1), source.weight.shape[-1]
    for name, rows in parts.items():
        for file, scale, alpha in adapters:
            a, b = (file.tensors.get(f"{name}.lora_{side}") for side in "ab")
            if a is None and b is None:
                continue
            rank = b.shape[-1] if b else 0
            if a is None or b is None or (a.shape, b.shape) != ((*experts, rank, columns), (*experts, len(rows), rank)):
                raise Error(f"{file.path}: its tensors for {name} do not suit this model; it was made for another")
            pairs.append(_Pair(index, rows.start, a, b, scale * (alpha / rank if alpha else 1)))
    return pairs


def low_rank_sources(
    adapters: Sequence[Adapter], sources: Sequence[MatrixSource], parts: Sequence[Mapping[str, range]]
) -> tuple[MatrixSource, list[MatrixSource]] | None:
    """All the first factors stacked, and for each source its second ones side by side.

    `parts` are the names that an adapter may have for some or all of each source's rows.
    """
    pairs = [pair for index, source in enumerate(sources) for pair in _pairs(adapters, index, source, parts[index])]
    if not pairs:
        return None
    first, ranks = sources[0], [pair.b.shape[-1] for pair in pairs]
    n_experts, width, columns = first.n_experts, round_up(sum(ranks), ROW_STEP), first.weight.shape[-1]
    places = [slice(end - rank, end) for rank, end in zip(ranks, np.cumsum(ranks), strict=True)]

    def stacked() -> np.ndarray:
        values = np.zeros((n_experts, width, columns), np.float32)
        for pair, place in zip(pairs, places, strict=True):
            values[:, place] = dequantized(pair.a)
        return values

    def side_by_side(index: int, n_rows: int) -> np.ndarray:
        values = np.zeros((n_experts, n_rows, width), np.float32)
        for pair, place in zip(pairs, places, strict=True):
            if pair.source == index:
                values[:, pair.first_row :][:, : pair.b.shape[-2], place] = pair.factor * dequantized(pair.b)
        return values

    down, whole = Derived(pairs[0].a, (n_experts, width, columns), stacked), (range(width),)
    ups = []
    for index, source in enumerate(sources):
        n_rows = prod(source.weight.shape[:-1]) // n_experts
        up = Derived(pairs[0].a, (n_experts, n_rows, width), partial(side_by_side, index, n_rows))
        up.name = f"{source.weight.name}.lora_b"
        ups.append(MatrixSource(up, FORMATS[up.type], n_experts, source.rows, whole))
    return MatrixSource(down, FORMATS[down.type], n_experts, whole, first.columns), ups
