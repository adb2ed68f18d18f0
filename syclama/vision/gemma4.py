"""What Gemma 4's two kinds of projector share: an image's size, the position embeddings and the last projection.

An image keeps its aspect ratio, and is scaled up or down to one tile with as many tokens as it may have.
"""

import math
from typing import TYPE_CHECKING

import numpy as np

from graphs.norm import Norm
from graphs.rows import Rows
from syclama.vision.encoder import ImageEncoder, PositionTerms, resize
from syclama.vision.step import EncoderStep
from syclama.vision.tile import Tile

if TYPE_CHECKING:
    from PIL.Image import Image

POOL_SIZE = 3
_DEFAULT_TOKENS = 280
_MAX_TOKENS = 1120  # This is the largest size that the models were trained on.
# E2B and E4B read an image causally. llama.cpp's files do not say so, and their widths identify them.
_CAUSAL_WIDTHS = (1536, 2560)
_POSITIONS = "v.position_embd.weight"


class Gemma4Encoder(ImageEncoder):
    """A subclass's `setup` sets `merge`, and calls `setup_gemma4`."""

    # This is token 0, whose per-layer embeddings the small models give to an image's tokens.
    architectures = ("gemma4",)
    placeholder = "<pad>"
    template_marker = "<|image|>"
    n_position_terms = 2

    def setup_gemma4(self) -> None:
        # There is a table for the columns, and then one for the rows.
        self._n_positions = math.prod(self.weights.tensor(_POSITIONS).shape[1:-1])
        self.positions = self.weights.vector(_POSITIONS, 2, self._n_positions, self.n_embd)
        if self._n_positions < self.merge:
            raise self.weights.error(f"{_POSITIONS} has {self._n_positions} positions, and a token needs {self.merge}")
        self.width = self.n_outputs("mm.input_projection")
        self._projection = self.linear("mm.", self.n_embd, {"input_projection": self.width})
        self.is_two_way = self.hparams.flag("two_way_attention", self.width not in _CAUSAL_WIDTHS)

    def max_tile_tokens(self, max_tokens: int | None = None) -> int:
        # The tokens of a very narrow image lie in one line, and each of its patches needs a position.
        return min(max_tokens or _DEFAULT_TOKENS, _MAX_TOKENS, self._n_positions // self.merge)

    def lay_out(self, image: "Image", max_tokens: int | None = None) -> list[str | Tile]:
        n_rows, n_columns = self._grid(image.height, image.width, self.max_tile_tokens(max_tokens))
        resized = resize(image, (n_columns * self.token_size, n_rows * self.token_size), "BICUBIC")
        return ["<|image>", self.tile(resized), "<image|>"]

    def _grid(self, height: int, width: int, n_tokens: int) -> tuple[int, int]:
        """Scale an image to the area of `n_tokens`, and return the whole rows and columns of tokens that it covers."""
        size = self.token_size
        factor = math.sqrt(n_tokens * size**2 / (height * width))
        n_rows = math.floor(factor * height / size)
        n_columns = math.floor(factor * width / size)
        if n_rows and n_columns:
            return n_rows, n_columns
        length = min(max(height, width) // min(height, width), n_tokens)
        return (1, length) if width > height else (length, 1)

    def position_terms(self, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> PositionTerms:
        indices = np.stack([columns, self._n_positions + rows], axis=1)
        return PositionTerms(indices, np.ones(indices.shape))

    def project(self, step: EncoderStep, x: Rows) -> list[Rows]:
        """Map [tokens, n_embd] to the language model's width. The norm has no weight."""
        return self._projection(step, step.norm(x, Norm(None, self.epsilon)))
