"""The tuner's benchmark for an indexer's scan. Only one kernel uses XMX, so that is checked, and nothing is timed."""

from array import array
from dataclasses import dataclass

import numpy as np

from graphs.cache import BatchIndex
from graphs.cache.batch import Segment
from graphs.cache.block_key import BlockKeyLayout
from graphs.selection import SelectionSpec, select_blocks
from graphs.selection.kernels import SCORE_STEP, XMX_VARIANT
from graphs.tuning import reference
from graphs.tuning.benchmark import LOW_PRECISION_NMSE, Benchmark, Expected, random_normal, upload_rows
from sycl_backend import CommandGraph, Device, DeviceFacts, TuningKey

_N_ROWS = 3
_N_BLOCKS = 2 * SCORE_STEP
_BLOCK_SIZE = 4
_PAGE_SIZE = 64
_BUDGET = 8


@dataclass(frozen=True)
class SelectionBenchmark(Benchmark):
    """Checks the scores of the scan on XMX, for an indexer of one shape."""

    layout: BlockKeyLayout
    n_heads: int

    @property
    def key(self) -> TuningKey:
        return TuningKey.of("index scan", heads=self.n_heads, head_dim=self.layout.head_dim)

    def variants(self, facts: DeviceFacts) -> list[str]:
        return [XMX_VARIANT] if facts.hardware.xmx and self.layout.quantized else []

    def trial(self, device: Device, graph: CommandGraph) -> list[Expected]:
        layout = self.layout
        # All rows lie in the open block, so they score the same finished ones.
        depth = _N_BLOCKS * _BLOCK_SIZE
        length = depth + _N_ROWS
        n_pages = depth // _PAGE_SIZE
        batch = BatchIndex(1, _N_ROWS, n_pages)
        device.allocate(batch.buffers, "tuning")
        segment = Segment(0, _N_ROWS, length, pages_offset=0, first_key=0, position=depth, period=1)
        batch.upload(device, [segment], [0] * _N_ROWS, array("i", range(n_pages)))

        keys = random_normal(0, _N_BLOCKS, layout.head_dim)
        queries = random_normal(1, _N_ROWS, self.n_heads, layout.head_dim)
        pages = device.upload(reference.block_key_rows(keys, layout))
        query_rows = upload_rows(device, queries.reshape(_N_ROWS, -1))
        scores = upload_rows(device, np.zeros((_N_ROWS, _N_BLOCKS)))
        table = device.upload(np.zeros((_N_ROWS, _BUDGET + 1), np.int32))
        spec = SelectionSpec(layout, self.n_heads, _BLOCK_SIZE, _BUDGET, _PAGE_SIZE, length, _N_ROWS)
        select_blocks(graph, spec, query_rows, pages, pages.nbytes // n_pages, batch, table, scores.place)

        # The Hadamard matrix is not normalized, so it multiplies each dot product by its order.
        products = max(layout.rotation, 1) * queries.astype(np.float64) @ keys.T
        return [Expected(scores, np.maximum(products, 0).sum(axis=1), LOW_PRECISION_NMSE)]
