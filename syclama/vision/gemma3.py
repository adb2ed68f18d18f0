"""Gemma 3. An image is stretched to one square tile, which passes through SigLIP.

Each token is the mean of 4 x 4 patches, normalized and projected. In the language model, the tokens all see each other.
"""

from typing import TYPE_CHECKING

from graphs.rows import Rows
from syclama.vision.encoder import Linear, resize
from syclama.vision.siglip import SiglipEncoder
from syclama.vision.step import EncoderStep
from syclama.vision.tile import Tile
from syclama.weights.derived import DerivedTensor, dequantize

if TYPE_CHECKING:
    from PIL.Image import Image

_PROJECTION = "mm.input_projection.weight"


class Gemma3(SiglipEncoder):
    """The projector type `gemma3`."""

    # The model's own <image_soft_token> is missing from the vocabulary of many GGUF files.
    architectures = ("gemma3",)
    placeholder = "<pad>"
    template_marker = "<start_of_image>"
    is_two_way = True

    def setup(self) -> None:
        self.setup_siglip(default_merge=4)
        self._norm = self.rms_norm("mm.soft_emb_norm", self.n_embd)
        # Unlike all other matrices, this one is stored as [inputs, outputs].
        self.width = self.weights.tensor(_PROJECTION).shape[-1]
        stored = self.weights.tensor(_PROJECTION, (self.n_embd, self.width))
        transposed = DerivedTensor(stored, (self.width, self.n_embd), lambda: dequantize(stored).T)
        self._projection = Linear(self.weights.projection_from(transposed))

    def forward(self, step: EncoderStep) -> list[Rows]:
        pooled = step.average_patches(self.siglip(step), self.merge**2)
        return self._projection(step, step.norm(pooled, self._norm))

    def lay_out(self, image: "Image", max_tokens: int | None = None) -> list[str | Tile]:
        square = resize(image, (self.image_size, self.image_size), "BILINEAR")
        return ["\n\n<start_of_image>", self.tile(square), "<end_of_image>\n\n"]
