"""Cases for STREAM_ROWS: weights cross from host memory on the second queue, and get the device's layout."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bench.ops.case import Case, require_equal, run
from dequant import FORMATS, Format
from graphs.matmul.host_rows import RepackedRows, fetch
from sycl_backend import CommandGraph, Device


def interleaved(rows: np.ndarray, format: Format, lanes: int) -> np.ndarray:
    """Repack GGUF's rows, which are uint8 [rows, row bytes], as dequant/interleaved.cl describes it."""
    blocks = rows.reshape(len(rows) // lanes, lanes, -1, format.block_bytes).transpose(0, 2, 1, 3)
    is_extra = np.zeros(format.block_bytes, bool)
    is_extra[format.extra_at :][: format.block_bytes % 4] = True
    words = blocks[..., ~is_extra].reshape(*blocks.shape[:3], -1, 4).swapaxes(2, 3)
    parts = [part.reshape(*blocks.shape[:2], -1) for part in (words, blocks[..., is_extra])]
    return np.concatenate(parts, axis=2).reshape(len(rows), -1)


@dataclass(frozen=True)
class StreamRows(Case):
    """Brings `m` rows of `k` weights from a host that interleaves `host_lanes` rows."""

    OP = "STREAM_ROWS"

    type_a: str
    m: int
    k: int
    host_lanes: int

    def check(self, device: Device) -> str:
        format = FORMATS[self.type_a]
        rows = self.rng().integers(0, 256, (self.m, format.row_bytes(self.k)), np.uint8)
        source = device.pinned_buffer(rows.nbytes)
        device.write(source, interleaved(rows, format, self.host_lanes))
        target = device.buffer(rows.nbytes)
        graph = CommandGraph(device.facts)
        host_rows = RepackedRows(source.at(0), self.m, format, self.k, self.host_lanes)
        copy = fetch(graph, host_rows, target, landing=device.buffer(rows.nbytes))
        device.copy_queue.start([copy])
        device.copy_queue.acquire([copy.target.buffer])
        run(device, graph)
        want = interleaved(rows, format, device.hardware.lanes)
        require_equal("the weights", device.read(target, rows.shape, np.uint8), want)
        return ""


def cases() -> Iterator[Case]:
    # The blocks of these formats have 0, 2 and 1 bytes beside their whole words.
    for name in ("q4_k", "q6_k", "mxfp4"):
        for host_lanes in (8, 16):
            yield StreamRows(name, 96, 768, host_lanes)
