"""Idefics 3 and SmolVLM. An image is stretched over a grid of square tiles, and is followed by an overview in one more.

Each tile passes through SigLIP. A token's patches are then put side by side, and projected by one matrix.
"""

from typing import TYPE_CHECKING

from graphs.rows import Rows
from sycl_backend import ceil_div, round_up
from syclama.vision.encoder import resize
from syclama.vision.siglip import SiglipEncoder
from syclama.vision.step import EncoderStep
from syclama.vision.tile import Tile

if TYPE_CHECKING:
    from PIL.Image import Image

_BOUNDARY = "<fake_token_around_image>"
_OVERVIEW = "<global-img>"
_MAX_EDGE = 4096  # `transformers` makes no image larger, whatever the model asks for.


class Idefics3(SiglipEncoder):
    """The projector type `idefics3`."""

    architectures = ("llama",)
    placeholder = "<image>"
    template_marker = "<image>"

    def setup(self) -> None:
        self.setup_siglip(default_merge=2)
        # Older files lack this key. Most models of theirs have four tiles along the longer side.
        self._longest_edge = min(self.hparams.size("preproc_image_size", 4 * self.image_size), _MAX_EDGE)
        self.width = self.n_outputs("mm.model.fc")
        self._projection = self.linear("mm.model.", self.n_embd * self.merge**2, {"fc": self.width})

    def forward(self, step: EncoderStep) -> list[Rows]:
        return self._projection(step, step.concatenate_patches(self.siglip(step), self.merge**2))

    def lay_out(self, image: "Image", max_tokens: int | None = None) -> list[str | Tile]:
        size = self.image_size
        image = resize(image, self._fitted_size(image, max_tokens), "LANCZOS")
        n_rows, n_columns = self._grid(image.size)
        image = resize(image, (n_columns * size, n_rows * size), "LANCZOS")
        overview = self.tile(resize(image, (size, size), "LANCZOS"))

        # The text between two tiles is one piece, so that it is tokenized as in the whole prompt.
        pieces: list[str | Tile] = []
        text = ""
        if n_rows * n_columns > 1:
            for row in range(n_rows):
                for column in range(n_columns):
                    crop = image.crop((column * size, row * size, (column + 1) * size, (row + 1) * size))
                    pieces += [f"{text}{_BOUNDARY}<row_{row + 1}_col_{column + 1}>", self.tile(crop)]
                    text = ""
                text = "\n"
            text += "\n"
        return [*pieces, text + _BOUNDARY + _OVERVIEW, overview, _BOUNDARY]

    def _fitted_size(self, image: "Image", max_tokens: int | None) -> tuple[int, int]:
        """Scale the image to the model's longest edge, or to the most tiles along it that `max_tokens` allows."""
        edge = self._longest_edge
        while max_tokens is not None and edge > self.image_size:
            n_rows, n_columns = self._grid(_with_longest_edge(image.size, edge))
            if (n_rows * n_columns + 1) * self.max_tile_tokens() <= max_tokens:
                break
            edge = round_up(edge, self.image_size) - self.image_size
        return _with_longest_edge(image.size, edge)

    def _grid(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the rows and columns of tiles. The longer side is rounded up first, and the other follows it."""
        width, height = size
        aspect_ratio = width / height
        if width >= height:
            width = round_up(width, self.image_size)
            height = int(width / aspect_ratio)
        else:
            height = round_up(height, self.image_size)
            width = int(height * aspect_ratio)
        return max(1, ceil_div(height, self.image_size)), max(1, ceil_div(width, self.image_size))


def _with_longest_edge(size: tuple[int, int], edge: int) -> tuple[int, int]:
    """Scale (width, height) up or down. The shorter side is rounded down, and then up to an even number."""
    width, height = size
    aspect_ratio = width / height
    if width >= height:
        return edge, max(1, round_up(int(edge / aspect_ratio), 2))
    return max(1, round_up(int(edge * aspect_ratio), 2)), edge
