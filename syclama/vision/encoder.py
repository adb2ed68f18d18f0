"""`ImageEncoder`, the base class of all kinds of projector file. It holds no device code.

An encoder cuts an image into tiles on the host. On the device, a tile is cut into square patches, which usually pass
through a vision transformer (ViT). Then each square of `merge` by `merge` patches becomes one token's embedding.
"""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

import numpy as np

from graphs.norm import Norm
from graphs.rows import Rows
from graphs.rowwise import LazyRows
from syclama.files import file_errors
from syclama.layers.hparams import Hyperparameters
from syclama.vision.step import EncoderStep, PatchAttention
from syclama.vision.tile import Tile
from syclama.weights import Extent, OutputRows, Projection, Weights

if TYPE_CHECKING:
    from PIL.Image import Image

_HASHED_BYTES = 4096  # This much of each tensor tells projectors apart, since training changes nearly all weights.


def resize(image: "Image", size: tuple[int, int], method: Literal["BILINEAR", "BICUBIC", "LANCZOS"]) -> "Image":
    """Resize to (width, height) with one of Pillow's filters, as `transformers` does."""
    from PIL.Image import Resampling

    return image.resize(size, Resampling[method])


class PositionTerms(NamedTuple):
    """Each patch's position embedding as a weighted sum of a table's rows. Both arrays are [patches, terms]."""

    indices: np.ndarray
    weights: np.ndarray


class Linear:
    """One or more linear layers that share an input."""

    def __init__(self, projection: Projection) -> None:
        self.projection = projection

    def __call__(self, step: EncoderStep, x: Rows | LazyRows, onto: Rows | None = None) -> list[Rows]:
        """Return each layer's result. The result of a single one may be added to `onto` in place."""
        return step.matmul(x, self.projection, onto)


class ImageEncoder(ABC):
    """A projector file's network. A subclass declares its weights in `setup`, which reads no data."""

    architectures: ClassVar[tuple[str, ...]] = ()
    """The architectures of the language models that this kind is made for. Empty means any."""
    placeholder: ClassVar[str]
    """The text of the token that stands in the prompt for each embedding."""
    template_marker: ClassVar[str]
    """The text that the model's chat template writes for an image. What `lay_out` returns replaces all of it."""
    n_position_terms: ClassVar[int] = 0
    """The number of terms that `position_terms` gives each patch."""

    width: int
    """The width of a token's embedding. `setup` sets it."""
    merge: int
    """A token covers this many patches in each direction. `setup` sets it."""
    attention: PatchAttention | None = None
    """`setup` sets this if the encoder has blocks."""
    is_two_way: bool = False
    """Whether a tile's tokens all see each other in the language model."""

    def __init__(self, weights: Weights, kind: str) -> None:
        self.weights = weights
        self.kind = kind
        self.hparams = Hyperparameters(weights, "clip.vision")
        self.n_embd = self.hparams.size("embedding_length")
        self.epsilon = self.hparams.number("attention.layer_norm_epsilon", 1e-6)
        # `setup` may change these three. A pixel's value becomes (value / 255 - mean) / std.
        self.patch_size = self.hparams.size("patch_size")
        self.mean = self._read_channels("image_mean")
        self.std = self._read_channels("image_std")
        self.setup()
        if not all(self.std):
            raise weights.error("clip.vision.image_std holds a zero")

    def _read_channels(self, key: str) -> tuple[float, ...]:
        values = self.weights.file.require(f"clip.vision.{key}", list)
        if len(values) != 3 or not all(isinstance(value, int | float) and math.isfinite(value) for value in values):
            raise self.weights.error(f"clip.vision.{key} should hold a number for each of red, green and blue")
        return tuple(values)

    @abstractmethod
    def setup(self) -> None:
        """Declare the weights, and set `width`, `merge` and `attention`."""

    @abstractmethod
    def max_tile_tokens(self, max_tokens: int | None = None) -> int:
        """Return the most tokens of any one tile that `lay_out` makes with this `max_tokens`."""

    @abstractmethod
    def lay_out(self, image: "Image", max_tokens: int | None = None) -> list[str | Tile]:
        """Resize an RGB image, and return what stands for it in a prompt: texts with special tokens, and tiles.

        The tiles have at most `max_tokens` together, unless the kind cannot make so few. None is the model's default.
        """

    @abstractmethod
    def forward(self, step: EncoderStep) -> list[Rows]:
        """Record a tile's pass. Return its tokens' embeddings, in parts whose widths add up to `width`."""

    def position_terms(self, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> PositionTerms:
        """Say what `step.add_positions` adds to the patches at `rows` and `columns`, in a tile of `shape` patches."""
        raise NotImplementedError

    @property
    def token_size(self) -> int:
        """A token covers this many pixels in each direction."""
        return self.patch_size * self.merge

    def tile(self, image: "Image") -> Tile:
        """Make a tile of an RGB image whose sides are multiples of `token_size`."""
        assert image.mode == "RGB" and not image.height % self.token_size and not image.width % self.token_size
        pixels = np.asarray(image)
        digest = hashlib.sha256(self._fingerprint + repr(pixels.shape).encode())
        digest.update(pixels.data)
        return Tile(pixels, (image.height // self.token_size, image.width // self.token_size), digest.digest())

    @cached_property
    @file_errors()
    def _fingerprint(self) -> bytes:
        file = self.weights.file
        digest = hashlib.sha256()
        for key in sorted(key for key in file.metadata if key.startswith("clip.")):
            digest.update(f"{key}={np.asarray(file.metadata[key]).tolist()}".encode())
        for name, tensor in sorted(file.tensors.items()):
            digest.update(f"{name} {tensor.type} {tensor.shape}".encode())
            digest.update(tensor.read(0, min(_HASHED_BYTES, tensor.nbytes)).data)
        return digest.digest()

    # These declare weights.

    def linear(self, prefix: str, n_inputs: Extent, outputs: Mapping[str, OutputRows]) -> Linear:
        """Declare `<prefix><name>.weight` for each name in `outputs`, with any biases. A kind may override this."""
        return Linear(self.weights.projection(prefix, n_inputs, outputs))

    def n_outputs(self, name: str) -> int:
        """Return the number of rows of `<name>.weight`."""
        return self.weights.tensor(f"{name}.weight").shape[0]

    def layer_norm(self, name: str, size: int, epsilon: float | None = None) -> Norm:
        weight = self.weights.vector(f"{name}.weight", size)
        return Norm(weight, epsilon or self.epsilon, self.weights.vector(f"{name}.bias", size))

    def rms_norm(self, name: str, size: Extent) -> Norm:
        return Norm(self.weights.vector(f"{name}.weight", size), self.epsilon)
