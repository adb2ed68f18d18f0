"""The share of a model that one device holds, and how tensors are cut for it."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from sycl_backend import Error

Cut = tuple[range, ...]  # stretches of rows or columns, in order
_LAYER = re.compile(r"blk\.(\d+)\.")


class Indivisible(Error):
    """The model cannot be cut for this many ranks."""


class Selection(NamedTuple):
    """Some of a tensor's `total` rows or columns."""

    total: int
    cut: Cut

    def times(self, factor: int) -> "Selection":
        return Selection(self.total * factor, tuple(scaled(stretch, factor) for stretch in self.cut))

    def part(self, pitch: int, first: int, size: int) -> Cut:
        """Of `pitch` rows for each chosen one, `size` from `first` on."""
        return tuple(scaled(range(1), size, each * pitch + first) for stretch in self.cut for each in stretch)

    @property
    def n_chosen(self) -> int:
        return length(self.cut)


Extent = int | Selection  # all of so many, or some


class Offload(NamedTuple):
    """What the CPU takes off a card."""

    n_layers: int = 0  # the first ones, with the embeddings
    n_moe_layers: int = 0  # the experts of this many first layers


@dataclass(frozen=True)
class Shard:
    split: Literal["none", "tensor", "context"] = "none"
    rank: int = 0
    size: int = 1
    offload: Offload = Offload()  # noqa: RUF009 - it is immutable
    is_host: bool = False  # it is the CPU that takes the offload

    @property
    def period(self) -> int:
        """It keeps every so many-th position of the cache."""
        return self.size if self.split == "context" else 1

    @property
    def cuts(self) -> bool:
        return self.split == "tensor"

    def runs_layer(self, layer: int) -> bool:
        return (layer < self.offload.n_layers) == self.is_host

    def offloads_experts(self, layer: int) -> bool:
        return self.offload.n_layers <= layer < self.offload.n_moe_layers

    def holds(self, tensor: str) -> bool:
        if layer := _LAYER.match(tensor):
            of_experts = "_exps." in tensor or "exp_probs_b" in tensor
            return (
                self.is_host if of_experts and self.offloads_experts(int(layer[1])) else self.runs_layer(int(layer[1]))
            )
        if tensor.startswith(("output", "cls")):
            return not self.is_host and not self.rank
        return self.runs_layer(0)

    def heads(self, count: int, what: str) -> Selection:
        if not self.cuts:
            return Selection(count, (range(count),))
        if count % self.size:
            raise Indivisible(f"its {count} {what} do not divide among {self.size} ranks")
        return Selection(count, (scaled(range(self.rank, self.rank + 1), count // self.size),))

    def columns(self, count: int, step: int, turn: int, what: str) -> Extent:
        """In whole steps. Ranks take turns at what is left over, so that over the layers they get the same."""
        if not self.cuts:
            return count
        if (n_steps := -(-count // step)) < self.size:
            raise Indivisible(f"its {count} {what} make {n_steps} blocks, too few for {self.size} ranks")
        place = (self.rank + turn) % self.size
        first, end = (min(n_steps * edge // self.size * step, count) for edge in (place, place + 1))
        return Selection(count, (range(first, end),))


def scaled(stretch: range, factor: int, offset: int = 0) -> range:
    return range(offset + stretch.start * factor, offset + stretch.stop * factor)


def length(cut: Cut) -> int:
    return sum(map(len, cut))
