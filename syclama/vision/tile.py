"""`Tile`, the unit in which images are encoded."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Tile:
    """An image, or a part of one, at the size that the encoder takes in one pass. Equal keys mean equal tiles."""

    pixels: np.ndarray = field(compare=False, repr=False)
    """These are uint8 [height, width, 3], in RGB."""
    grid: tuple[int, int]
    """The rows and the columns of the tokens that the tile becomes."""
    key: bytes
    """A hash of the pixels, their shape and the projector."""

    @property
    def n_tokens(self) -> int:
        rows, columns = self.grid
        return rows * columns
