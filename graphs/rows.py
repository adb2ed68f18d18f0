"""Activations: one row of f32 for each token."""

from dataclasses import dataclass, replace

from sycl_backend import Pointer, Scratch, round_up

ROW_STEP = 32  # rows, and the matrices that make them, are padded to this, so that matmul has no edge cases


@dataclass(frozen=True)
class Rows:
    place: Pointer
    count: int
    width: int
    stride: int  # in floats

    @classmethod
    def scratch(cls, count: int, width: int) -> "Rows":
        stride = round_up(width, ROW_STEP)
        return cls(Scratch(("rows", stride), 4 * count * stride).at(0), count, width, stride)

    def columns(self, first: int, width: int) -> "Rows":
        return replace(self, place=self.place.at(4 * first), width=width)

    def part(self, first: int, count: int) -> "Rows":
        return replace(self, place=self.place.at(4 * first * self.stride), count=count)
