"""Quantizes and dequantizes rows on the device, between any two formats and layouts."""

from dataclasses import dataclass
from functools import cache

from dequant.format import Format
from sycl_backend import CommandGraph, Kernel, Place, ceil_div, read_cl


@dataclass(frozen=True)
class Strided:
    """Describes an [outer][inner] array of rows in `format`, such as tokens and heads. Strides are in bytes."""

    place: Place
    format: Format
    outer_stride: int
    inner_stride: int

    @classmethod
    def dense(cls, place: Place, format: Format, n_inner: int, width: int) -> "Strided":
        """Describe rows of `width` values that have no gaps between them."""
        row_bytes = format.row_bytes(width)
        return cls(place, format, n_inner * row_bytes, row_bytes)


@cache
def convert_kernel(source: Format, target: Format) -> Kernel:
    return Kernel("convert", source.row_code("from_"), target.row_code("to_"), read_cl(__file__, "convert"))


def convert(graph: CommandGraph, source: Strided, target: Strided, shape: tuple[int, int, int]) -> None:
    """Copy `shape` = (outer, inner, width) values from `source` to `target`, changing their format."""
    n_outer, n_inner, width = shape
    assert width % source.format.block_size == 0
    assert width % target.format.block_size == 0
    assert target.format.writable
    graph.launch(
        convert_kernel(source.format, target.format),
        n_outer * n_inner * ceil_div(width, 32),
        grain=64,
        source=source.place,
        source_outer=source.outer_stride,
        source_inner=source.inner_stride,
        target=target.place,
        target_outer=target.outer_stride,
        target_inner=target.inner_stride,
        n_inner=n_inner,
        width=width,
    )
