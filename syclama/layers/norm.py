"""RMS norm as a layer, which is fused into the matmul that follows it."""

from graphs.norm import Norm
from graphs.rows import Rows
from graphs.rowwise import LazyRows, rms_norm


class RMSNorm(Norm):
    """Computes x / sqrt(mean(x^2) + epsilon) * weight.

    Calling it records nothing: the matmul that takes the result applies the norm while it reads its input. Where no
    matmul follows, pass it to `Step.norm` instead.
    """

    def __call__(self, x: Rows) -> LazyRows:
        assert self.weight
        return rms_norm(x, self.weight, self.epsilon)
