"""Describes which rows or columns of a tensor a device loads, and in which order."""

from collections.abc import Iterable
from typing import NamedTuple

Ranges = tuple[range, ...]


class Selection(NamedTuple):
    """Some of the `total` indices along one axis, such as the heads that one rank holds under tensor parallelism.

    The selected indices are those of `ranges`, in that order, so a selection can also reorder a tensor's rows.
    """

    total: int
    ranges: Ranges

    @classmethod
    def of(cls, extent: "Extent") -> "Selection":
        """Return a selection as it is, and turn a plain size into the selection of everything."""
        return extent if isinstance(extent, Selection) else cls(extent, (range(extent),))

    @classmethod
    def concatenate(cls, parts: Iterable["Selection"]) -> "Selection":
        """Return the selection for an axis on which the parts' axes lie one after another."""
        total = 0
        ranges: list[range] = []
        for part in parts:
            ranges += part.shifted_ranges(total)
            total += part.total
        return cls(total, tuple(ranges))

    @property
    def n_selected(self) -> int:
        return sum(map(len, self.ranges))

    @property
    def is_all(self) -> bool:
        return self.n_selected == self.total

    def indices(self) -> list[int]:
        return [index for span in self.ranges for index in span]

    def times(self, size: int) -> "Selection":
        """Expand each index into `size` consecutive ones. This turns a selection of heads into one of their rows."""
        return Selection(self.total * size, tuple(range(span.start * size, span.stop * size) for span in self.ranges))

    def shifted_ranges(self, offset: int) -> Ranges:
        return tuple(range(span.start + offset, span.stop + offset) for span in self.ranges)


# An axis of a tensor is given as its size if the device loads all of it, and otherwise as a selection.
Extent = int | Selection
