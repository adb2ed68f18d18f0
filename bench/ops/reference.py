"""The operations in plain float64 NumPy. The tuner needs all of them but RoPE."""

import numpy as np

from graphs.tuning.reference import attention, clamped_swiglu, delta_net, geglu, rms_norm, rotate, sigmoid, swiglu

__all__ = ["attention", "clamped_swiglu", "delta_net", "geglu", "rms_norm", "rope", "rotate", "sigmoid", "swiglu"]


def rope(x: np.ndarray, angles: np.ndarray, interleaved: bool) -> np.ndarray:
    """Turn the leading pairs of `x`, [tokens, heads, size], by `angles`, [tokens, pairs]."""
    pairs, out = angles.shape[1], x.astype(np.float64)
    first, second = (
        (np.s_[: 2 * pairs : 2], np.s_[1 : 2 * pairs : 2]) if interleaved else (np.s_[:pairs], np.s_[pairs : 2 * pairs])
    )
    turned = (out[..., first] + 1j * out[..., second]) * np.exp(1j * angles.astype(np.float64))[:, None]
    out[..., first], out[..., second] = turned.real, turned.imag
    return out
