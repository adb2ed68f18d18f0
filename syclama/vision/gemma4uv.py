"""Gemma 4's unified model has no vision transformer. One matrix embeds a token's pixels, between layer norms."""

from graphs.rows import Rows
from syclama.vision.gemma4 import POOL_SIZE, Gemma4Encoder
from syclama.vision.step import EncoderStep

_LAYER_NORM_EPSILON = 1e-5  # This is PyTorch's default. The file's epsilon is for the last norm.


class Gemma4UV(Gemma4Encoder):
    """The projector type `gemma4uv`."""

    def setup(self) -> None:
        # The file has the sizes of the other kind, which pools small patches. Here a token is one large patch.
        self.patch_size *= self.hparams.size("projector.scale_factor", POOL_SIZE)
        self.merge = 1
        n_values = 3 * self.patch_size**2
        self._pixel_norm = self.layer_norm("v.patch_norm.1", n_values, _LAYER_NORM_EPSILON)
        self._patch_embedding = self.linear("v.", n_values, {"patch_embd": self.n_embd})
        self._embedding_norm = self.layer_norm("v.patch_norm.2", self.n_embd, _LAYER_NORM_EPSILON)
        self._position_norm = self.layer_norm("v.patch_norm.3", self.n_embd, _LAYER_NORM_EPSILON)
        self.setup_gemma4()

    def forward(self, step: EncoderStep) -> list[Rows]:
        (x,) = self._patch_embedding(step, step.norm(step.patches(), self._pixel_norm))
        x = step.add_positions(step.norm(x, self._embedding_norm), self.positions)
        return self.project(step, step.norm(x, self._position_norm))
