"""`Rows`, the type of all activations on a device: a matrix of f32 with one row for each token."""

from dataclasses import dataclass

from sycl_backend import Argument, Buffer, Pointer, Scratch, round_up

# Rows of activations, and the weight matrices that make them, are padded to this, so that matmul has no edge cases.
ROW_STEP = 32
_FLOAT_BYTES = 4


class PaddedCount(int):
    """A number of rows of which the last few may be padding.

    A batch is padded to one of a few sizes, so that its recorded graph can be used again. Before each run, the number
    of real rows is written to the int at `real_at`, on the device.
    """

    real_at: Pointer

    def __new__(cls, count: int, real_at: Pointer) -> "PaddedCount":
        self = super().__new__(cls, count)
        self.real_at = real_at
        return self


def real_count(count: int) -> dict[str, Argument]:
    """Return the arguments `is_padded` and `real_count`, for a kernel that skips the work on padding rows."""
    real_at = count.real_at if isinstance(count, PaddedCount) else None
    return {"is_padded": real_at is not None, "real_count": real_at}


@dataclass(frozen=True)
class Rows:
    """A view of `count` rows of `width` floats, which start at `place` and lie `stride` floats apart."""

    place: Pointer
    count: int
    width: int
    stride: int

    @classmethod
    def scratch(cls, count: int, width: int, kind: str = "rows") -> "Rows":
        """Return temporary rows. After the last launch that names them, their memory passes to others of `kind`."""
        stride = round_up(width, ROW_STEP)
        memory = Scratch((kind, stride), _FLOAT_BYTES * count * stride)
        return cls(memory.at(0), count, width, stride)

    @classmethod
    def persistent(cls, count: int, width: int) -> "Rows":
        """Return rows in a buffer of their own, `place.buffer`, which the caller allocates."""
        stride = round_up(width, ROW_STEP)
        memory = Buffer(_FLOAT_BYTES * count * stride)
        return cls(memory.at(0), count, width, stride)

    def split(self, n_pieces: int) -> "Rows":
        """Reshape [count][width] to [count * n_pieces][width / n_pieces], such as a row for each head."""
        assert self.width == self.stride
        assert self.width % n_pieces == 0
        width = self.width // n_pieces
        return Rows(self.place, self.count * n_pieces, width, width)

    def columns(self, first: int, width: int) -> "Rows":
        """Return a view of `width` columns from `first` on."""
        return Rows(self.place.at(_FLOAT_BYTES * first), self.count, width, self.stride)

    def split_columns(self, *widths: int) -> list["Rows"]:
        """Return views of consecutive columns, one for each of `widths`."""
        views = []
        first = 0
        for width in widths:
            views.append(self.columns(first, width))
            first += width
        return views

    def part(self, first: int, count: int) -> "Rows":
        """Return a view of `count` rows from `first` on."""
        return Rows(self.place.at(_FLOAT_BYTES * first * self.stride), count, self.width, self.stride)
