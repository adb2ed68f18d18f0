"""The operations in plain float64 NumPy. The tuner needs all of them but RoPE."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphs.tuning.reference import (
    attention,
    clamped_swiglu,
    geglu,
    gelu,
    recurrence,
    rms_norm,
    rotate,
    sigmoid,
    squared_relu,
    swiglu,
)

__all__ = ["attention", "clamped_swiglu", "geglu", "gelu", "recurrence", "rms_norm", "rope", "rotate", "sigmoid"]
__all__ += ["squared_relu", "swiglu"]


def exact_keys(n_queries: int, n_keys: int, n_last: int, step: int) -> np.ndarray:
    """[query][key]: whether the newest queries see that key unquantized."""
    keys, lengths = np.arange(n_keys), np.arange(n_keys - n_queries, n_keys)[:, None] + 1
    return (keys < 4 * bool(n_last)) | ((keys // step + 1) * step > lengths - n_last)


def attention_in_two_forms(
    q: np.ndarray, stored: Sequence[np.ndarray], exact: Sequence[np.ndarray], is_exact: np.ndarray, **rules: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Each query takes a key's K and V from `exact` or from `stored`."""
    given = 0 if rules.get("bias") is None else rules["bias"][:, :, : is_exact.shape[1]]
    masks = [np.where(shown, 0, -np.inf)[None] + given for shown in (~is_exact, is_exact)]
    rules["bias"] = masks[0]
    far, far_lse = attention(q, stored[0], stored[1], **rules)
    rules.update(bias=masks[1], sinks=None)
    near, near_lse = attention(q, exact[0], exact[1], **rules)
    lse = np.logaddexp(far_lse, near_lse)
    shares = [np.exp(part - np.maximum(lse, -1e300))[..., None] for part in (far_lse, near_lse)]
    return shares[0] * far + shares[1] * near, lse


def rope(x: np.ndarray, angles: np.ndarray, interleaved: bool) -> np.ndarray:
    """Turn the leading pairs of `x`, [tokens, heads, size], by `angles`, [tokens, pairs]."""
    pairs, out = angles.shape[1], x.astype(np.float64)
    first, second = (
        (np.s_[: 2 * pairs : 2], np.s_[1 : 2 * pairs : 2]) if interleaved else (np.s_[:pairs], np.s_[pairs : 2 * pairs])
    )
    turned = (out[..., first] + 1j * out[..., second]) * np.exp(1j * angles.astype(np.float64))[:, None]
    out[..., first], out[..., second] = turned.real, turned.imag
    return out
