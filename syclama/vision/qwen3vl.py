"""The encoder of Qwen3-VL, and of Qwen 3.5 and later. An image is one tile of any shape, and nearly keeps its size.

Patches know their places from a learned table, which is stretched to the tile's shape, and from 2-D RoPE. A "merger"
turns each 2 x 2 patches into a token. With deepstack, some blocks have a merger of their own, whose output the
language model adds after one of its first layers.
"""

import math
from typing import TYPE_CHECKING

import numpy as np

from graphs.rows import Rows
from syclama.vision.encoder import ImageEncoder, PositionTerms, resize
from syclama.vision.step import EncoderStep
from syclama.vision.tile import Tile
from syclama.vision.vit import MLP, Gelu, ViTBlock, patch_embedding, read_attention

if TYPE_CHECKING:
    from PIL.Image import Image

_ROPE_BASE = 1e4
# A screenshot of 1920 x 1080 keeps its size with this. The models allow 16,384, which would take gigabytes to encode.
_DEFAULT_MAX_TOKENS = 2048
# The published checkpoints enlarge a smaller image to this. llama.cpp's converter does not store it.
_DEFAULT_MIN_PIXELS = 256 * 256


class Qwen3VLMerger(ImageEncoder):
    """The projector type `qwen3vl_merger`."""

    architectures = ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe", "qwen4", "qwen4moe", "qwen4exp")
    placeholder = "<|image_pad|>"
    template_marker = "<|vision_start|><|image_pad|><|vision_end|>"
    n_position_terms = 4

    def setup(self) -> None:
        self.merge = self.hparams.size("spatial_merge_size", 2)
        self._min_pixels = self.hparams.size("image_min_pixels", _DEFAULT_MIN_PIXELS)
        self.attention = read_attention(self, rope_base=_ROPE_BASE)
        # A patch spans two frames of a video, and an image is in both.
        self._patch_embedding = patch_embedding(self, ("v.patch_embd.weight", "v.patch_embd.weight.1"))
        self._table_side = math.isqrt(self.n_outputs("v.position_embd"))
        self._positions = self.weights.vector("v.position_embd.weight", self._table_side**2, self.n_embd)
        self._blocks = [ViTBlock(self, layer) for layer in range(self.hparams.size("block_count"))]

        merged_width = self.merge**2 * self.n_embd
        self._final_norm = self.layer_norm("v.post_ln", self.n_embd)
        self._merger = MLP(self, "mm.", "0", "2", merged_width, Gelu.ERF)
        self._deepstack = {}
        for layer in range(len(self._blocks)):
            prefix = f"v.deepstack.{layer}."
            if f"{prefix}fc1.weight" in self.weights:
                norm = self.layer_norm(f"{prefix}norm", merged_width)
                self._deepstack[layer] = norm, MLP(self, prefix, "fc1", "fc2", merged_width, Gelu.ERF)
        self.width = self._merger.width + sum(merger.width for _, merger in self._deepstack.values())

    def forward(self, step: EncoderStep) -> list[Rows]:
        (x,) = self._patch_embedding(step, step.patches())
        step.add_positions(x, self._positions)
        features = []
        for layer, block in enumerate(self._blocks):
            block(step, x)
            if layer in self._deepstack:  # These mergers normalize a token's patches together, and the last one each.
                norm, merger = self._deepstack[layer]
                features.append(merger(step, step.norm(step.concatenate_patches(x, self.merge**2), norm)))
        merged = step.concatenate_patches(step.norm(x, self._final_norm), self.merge**2)
        return [self._merger(step, merged), *features]

    def position_terms(self, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> PositionTerms:
        """Interpolate the square table bilinearly, with its corners on the tile's."""
        by_row = self._neighbours(rows, shape[0])
        by_column = self._neighbours(columns, shape[1])
        indices = by_row.indices[:, :, None] * self._table_side + by_column.indices[:, None, :]
        weights = by_row.weights[:, :, None] * by_column.weights[:, None, :]
        return PositionTerms(indices.reshape(len(rows), -1), weights.reshape(len(rows), -1))

    def _neighbours(self, coordinates: np.ndarray, n_patches: int) -> PositionTerms:
        """Return the two places along one side of the table between which each patch lies, and their weights."""
        last = self._table_side - 1
        places = coordinates * last / max(n_patches - 1, 1)
        before = places.astype(np.int32)
        fractions = places - before
        indices = np.column_stack([before, before + 1]).clip(max=last)
        return PositionTerms(indices, np.column_stack([1 - fractions, fractions]))

    def max_tile_tokens(self, max_tokens: int | None = None) -> int:
        return max_tokens or _DEFAULT_MAX_TOKENS

    def lay_out(self, image: "Image", max_tokens: int | None = None) -> list[str | Tile]:
        n_rows, n_columns = self._grid(image.height, image.width, self.max_tile_tokens(max_tokens))
        resized = resize(image, (n_columns * self.token_size, n_rows * self.token_size), "BICUBIC")
        return ["<|vision_start|>", self.tile(resized), "<|vision_end|>"]

    def _grid(self, height: int, width: int, max_tokens: int) -> tuple[int, int]:
        """Return the rows and columns of tokens: the nearest to the image's size, or else scaled into the limits."""
        size = self.token_size
        n_rows = round(height / size)
        n_columns = round(width / size)
        if n_rows * n_columns * size**2 < self._min_pixels:
            growth = math.sqrt(self._min_pixels / (height * width))
            n_rows = math.ceil(height * growth / size)
            n_columns = math.ceil(width * growth / size)
        if n_rows * n_columns <= max_tokens:
            return n_rows, n_columns
        shrinkage = math.sqrt(height * width / (max_tokens * size**2))
        n_rows = math.floor(height / shrinkage / size)
        n_columns = math.floor(width / shrinkage / size)
        # A very thin image is one token thick, and is squeezed along its other side.
        return min(max(n_rows, 1), max_tokens), min(max(n_columns, 1), max_tokens)
