"""Looks up rows of a table that is in no device's memory. The host copies their bytes, and the device dequantizes.

A row may have any length that its format allows, since a token's rows are dequantized as one.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from dequant import Format
from graphs.rows import Rows
from sycl_backend import CommandGraph, Device, HostStep, Kernel, Place, Scratch, read_cl

FETCH_STEP = "fetch rows"
_OVERREAD_BYTES = 64

# It gets int32 [rows] indices, and writes those rows of the table to a place on the device.
Fetch = Callable[[np.ndarray, Device, Place], None]


@cache
def _kernel(format: Format) -> Kernel:
    return Kernel("dequantize_fetched", format.row_code(), read_cl(__file__, "fetched_rows"))


def fetch_rows(
    graph: CommandGraph, fetch: Fetch, format: Format, indices: Place, out: Rows, row_length: int, factor: float
) -> Rows:
    """Fill `out` with the rows that int32 [tokens][out.width / row_length] `indices` name, times `factor`."""
    n_rows = out.count * out.width // row_length
    token_bytes = format.row_bytes(out.width)
    fetched = Scratch("fetched rows", out.count * token_bytes + _OVERREAD_BYTES)

    def run(device: Device, places: Any) -> None:
        fetch(device.read(places["indices"], n_rows, np.int32), device, places["fetched"])

    graph.steps.append(HostStep(FETCH_STEP, run, {"indices": indices, "fetched": fetched}))
    graph.launch(
        _kernel(format),
        out.count * out.stride // 16,
        grain=256,
        fetched=fetched,
        token_bytes=token_bytes,
        width=out.width,
        factor=factor,
        out=out.place,
        stride=out.stride,
    )
    return out
