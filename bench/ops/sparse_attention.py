"""The cases for SPARSE_ATTN: attention in which each query sees only the blocks of keys that it has chosen."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bench.ops.attention import Attention, CachedSequence
from bench.ops.case import Case
from dequant import CACHE_FORMATS
from sycl_backend import ceil_div


@dataclass(frozen=True)
class SparseAttention(Attention):
    """The reference attends to all keys, under a bias that masks the blocks which a query has not chosen.

    Most queries choose their own block, which may be open, and the first. The rest are drawn from the whole sequence,
    so some lie after the query or before its window. Where there are several queries, the second chooses none.
    """

    OP = "SPARSE_ATTN"

    blocks: int = 33
    """The most blocks that a query chooses."""
    block_size: int = 4

    def _choose(self, rng: np.random.Generator, sequence: CachedSequence) -> np.ndarray:
        """Return [queries, blocks], in any order. -1 takes a tenth of the places, and those that are left over."""
        n_keys = len(sequence.k)
        rows = np.arange(sequence.n_queries)
        priorities = rng.random((sequence.n_queries, ceil_div(n_keys, self.block_size)))
        priorities[:, 0] -= 1
        priorities[rows, (n_keys - sequence.n_queries + rows) // self.block_size] -= 2
        best = np.argsort(priorities)[:, : self.blocks]
        chosen = np.full((sequence.n_queries, self.blocks), -1)
        chosen[:, : best.shape[1]] = best
        chosen[:, 1:][rng.random(chosen[:, 1:].shape) < 0.1] = -1
        chosen[1:2] = -1
        return rng.permuted(chosen, axis=1)

    def _restrict_keys(
        self, rng: np.random.Generator, sequences: list[CachedSequence], biases: list[np.ndarray | None]
    ) -> tuple[dict[str, Any], list[np.ndarray | None]]:
        tables = [self._choose(rng, sequence) for sequence in sequences]
        masked: list[np.ndarray | None] = []
        for sequence, table, bias in zip(sequences, tables, biases, strict=True):
            n_keys = len(sequence.k)
            is_chosen = np.array([np.isin(np.arange(n_keys) // self.block_size, row) for row in table])
            mask = np.where(is_chosen, 0, -np.inf)[None]
            masked.append(mask if bias is None else mask + bias[:, :, :n_keys])
        return {"blocks": np.concatenate(tables), "block_size": self.block_size}, masked


def _grid() -> Iterator[SparseAttention]:
    base = SparseAttention(64, 64, 2, 4, 701, 37, "q8_0", "q8_0", path="sparse")
    for name in CACHE_FORMATS:
        typed = replace(base, type_K=name, type_V=name)
        yield typed
        yield replace(typed, nb=1, blocks=129, rotate=True, exact=128)
    for name in ("f16", "q8_0", "kv4"):
        typed = replace(base, type_K=name, type_V=name)
        # These have only an open block, one whole block, and fewer blocks than a query may choose.
        yield from (replace(typed, kv=kv, nb=nb) for kv, nb in ((1, 1), (3, 3), (4, 1), (5, 5), (70, 70)))
        for block_size, blocks in ((1, 200), (3, 50), (16, 1), (64, 5), (100, 4), (1000, 2)):
            yield replace(typed, nb=3, blocks=blocks, block_size=block_size, page=16, exact=64)
        yield replace(typed, nb=150, exact=32, seqs=3)
        yield replace(typed, nb=2, blocks=129, seqs=5, sinks=True)
        yield replace(typed, blocks=129, window=90, exact=32)
        yield replace(typed, causal=False, exact=32)
        yield replace(typed, bias="holes", alibi=True, softcap=5, sinks=True, exact=32, seqs=2)
        yield replace(typed, nb=1, blocks=129, bias="heads", budget=0)
        yield replace(typed, huge=name != "kv4", input="f32" if name != "kv4" else "bf16")
    yield from (replace(base, nb=5, nh=1, nr=nr) for nr in (1, 3, 12, 44))
    yield replace(base, hsk=72, hsv=40, type_K="f16", type_V="f32")
    yield replace(base, hsk=192, hsv=128, type_K="kv3", type_V="q4_1")
    yield replace(base, type_K="f16", type_V="kv4")
    # This is Qwen 4's shape.
    yield from (replace(base, hsk=256, hsv=256, nr=8, kv=4099, nb=nb, blocks=513, exact=128) for nb in (1, 9))


def cases() -> list[Case]:
    return list(_grid())
