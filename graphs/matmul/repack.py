"""Repacks rows of any format from GGUF's layout into the one that the matmul kernels read (see repack_cpu.cl)."""

from functools import cache

from dequant import Format
from graphs.rows import ROW_STEP
from sycl_backend import CommandGraph, Kernel, Place, ceil_div, read_cl, round_up

_PIECE_WORDS = 4  # A task of the gpu family moves this much of one row.


@cache
def repack_kernel(family: str) -> Kernel:
    return Kernel("repack", read_cl(__file__, f"repack_{family}"))


def repack(graph: CommandGraph, format: Format, source: Place, n_rows: int, columns: int, target: Place) -> None:
    """Record the launch that interleaves `n_rows` rows, and pads them and their columns to multiples of ROW_STEP."""
    hardware = graph.facts.hardware
    padded_rows = round_up(n_rows, ROW_STEP)
    padded_blocks = round_up(columns, ROW_STEP) // format.block_size
    if hardware.family == "cpu":
        blocks_per_task = ceil_div(ROW_STEP, format.block_size)
        n_tasks = padded_rows // hardware.lanes * padded_blocks // blocks_per_task
    else:
        blocks_per_task = ceil_div(4 * _PIECE_WORDS, format.block_bytes)
        n_pieces = ceil_div(blocks_per_task * format.block_bytes // 4, _PIECE_WORDS)
        n_tasks = padded_rows * padded_blocks // blocks_per_task * n_pieces
    graph.launch(
        repack_kernel(hardware.family),
        n_tasks,
        grain=256,
        source=source,
        n_rows=n_rows,
        n_blocks=columns // format.block_size,
        target=target,
        padded_blocks=padded_blocks,
        block_bytes=format.block_bytes,
        extra_at=format.extra_at,
        blocks_per_task=blocks_per_task,
    )
