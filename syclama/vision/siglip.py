"""SigLIP's vision transformer, which takes square tiles of one size. Several kinds of projector start with it."""

import numpy as np

from graphs.rows import Rows
from syclama.vision.encoder import ImageEncoder, PositionTerms
from syclama.vision.step import EncoderStep
from syclama.vision.vit import ViTBlock, patch_embedding, read_attention


class SiglipEncoder(ImageEncoder):
    """A subclass's `setup` calls `setup_siglip`, and its `forward` merges and projects the result of `siglip`."""

    n_position_terms = 1

    def setup_siglip(self, default_merge: int) -> None:
        self.image_size = self.hparams.size("image_size")
        self.merge = self.hparams.size("projector.scale_factor", default_merge)
        if self.image_size % self.token_size:
            raise self.weights.error(f"its tiles of {self.image_size} pixels are no multiple of {self.token_size}")
        if not self.weights.file.get("clip.use_gelu", bool, False):
            raise self.weights.error("its activation is not GELU, which is the only one supported")
        self.attention = read_attention(self)
        self._patch_embedding = patch_embedding(self)
        n_patches = (self.image_size // self.patch_size) ** 2
        self._positions = self.weights.vector("v.position_embd.weight", n_patches, self.n_embd)
        self._blocks = [ViTBlock(self, layer) for layer in range(self.hparams.size("block_count"))]
        self._final_norm = self.layer_norm("v.post_ln", self.n_embd)

    def max_tile_tokens(self, max_tokens: int | None = None) -> int:
        return (self.image_size // self.token_size) ** 2

    def position_terms(self, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> PositionTerms:
        indices = (rows * shape[1] + columns)[:, None]
        return PositionTerms(indices, np.ones(indices.shape))

    def siglip(self, step: EncoderStep) -> Rows:
        """Return [patches, n_embd]."""
        (x,) = self._patch_embedding(step, step.patches())
        step.add_positions(x, self._positions)
        for block in self._blocks:
            block(step, x)
        return step.norm(x, self._final_norm)
