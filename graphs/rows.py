"""Activations: one row of f32 for each token."""

from dataclasses import dataclass, replace
from itertools import accumulate

from sycl_backend import Argument, Buffer, Pointer, Scratch, round_up

ROW_STEP = 32  # rows, and the matrices that make them, are padded to this, so that matmul has no edge cases


class PaddedCount(int):
    """A count of rows of which the last few are padding. The int at `real_at` says how many are not, at each replay."""

    real_at: Pointer

    def __new__(cls, count: int, real_at: Pointer) -> "PaddedCount":
        self = super().__new__(cls, count)
        self.real_at = real_at
        return self


def real_count(count: int) -> dict[str, Argument]:
    """The arguments of a kernel that spares itself the work on padding."""
    real = count.real_at if isinstance(count, PaddedCount) else None
    return {"is_padded": real is not None, "real_count": real}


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

    @classmethod
    def persistent(cls, count: int, width: int) -> "Rows":
        """In a buffer of their own, which the caller allocates."""
        stride = round_up(width, ROW_STEP)
        return cls(Buffer(4 * count * stride).at(0), count, width, stride)

    def split(self, n_pieces: int) -> "Rows":
        """Each row's equal pieces, as rows of their own."""
        assert self.width == self.stride and self.width % n_pieces == 0
        return Rows(self.place, self.count * n_pieces, self.width // n_pieces, self.width // n_pieces)

    def columns(self, first: int, width: int) -> "Rows":
        return replace(self, place=self.place.at(4 * first), width=width)

    def split_columns(self, *widths: int) -> list["Rows"]:
        return [self.columns(first, width) for first, width in zip(accumulate(widths, initial=0), widths, strict=False)]

    def part(self, first: int, count: int) -> "Rows":
        return replace(self, place=self.place.at(4 * first * self.stride), count=count)
