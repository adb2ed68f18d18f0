"""Reference implementations of the operations, in plain float64 NumPy.

Most of them come from the tuner, which checks kernels against them too. This module adds RoPE, and attention over a
cache with "exact ends": a quantized cache that also keeps a sequence's first and last positions in FP16.
"""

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

__all__ = [
    "attention",
    "attention_with_exact_ends",
    "clamped_swiglu",
    "exact_keys",
    "geglu",
    "gelu",
    "recurrence",
    "rms_norm",
    "rope",
    "rotate",
    "sigmoid",
    "squared_relu",
    "swiglu",
]

_N_FIRST_EXACT = 4


def exact_keys(n_queries: int, n_keys: int, n_last: int, step: int) -> np.ndarray:
    """Return a mask, [queries, keys], of the keys that each of the newest queries sees in FP16.

    A query sees at least its last `n_last` keys in FP16, from a multiple of `step` on. Unless `n_last` is 0, it also
    sees the first four in FP16.
    """
    keys = np.arange(n_keys)
    lengths = np.arange(n_keys - n_queries, n_keys)[:, None] + 1
    is_first = keys < (_N_FIRST_EXACT if n_last else 0)
    is_recent = (keys // step + 1) * step > lengths - n_last
    return is_first | is_recent


def attention_with_exact_ends(
    q: np.ndarray, quantized: Sequence[np.ndarray], exact: Sequence[np.ndarray], is_exact: np.ndarray, **options: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Return the output and the log-sum-exp of attention in which each key has two versions.

    `quantized` and `exact` are each a pair of K and V. `is_exact`, [queries, keys], says which version a query sees.
    `options` are those of `attention`.
    """
    n_keys = is_exact.shape[1]
    bias = 0 if options.get("bias") is None else options["bias"][:, :, :n_keys]

    options["bias"] = np.where(is_exact, -np.inf, 0)[None] + bias
    quantized_out, quantized_lse = attention(q, quantized[0], quantized[1], **options)

    options["bias"] = np.where(is_exact, 0, -np.inf)[None] + bias
    options["sinks"] = None  # The first pass has counted them.
    exact_out, exact_lse = attention(q, exact[0], exact[1], **options)

    lse = np.logaddexp(quantized_lse, exact_lse)
    finite_lse = np.maximum(lse, -1e300)  # A row that sees no key would otherwise give NaN.
    quantized_share = np.exp(quantized_lse - finite_lse)[..., None]
    exact_share = np.exp(exact_lse - finite_lse)[..., None]
    return quantized_share * quantized_out + exact_share * exact_out, lse


def rope(x: np.ndarray, angles: np.ndarray, interleaved: bool) -> np.ndarray:
    """Rotate the leading pairs of channels of `x`, [tokens, heads, size], by `angles`, [tokens, pairs].

    A pair is two adjacent channels if `interleaved`, and otherwise channel i and channel i + pairs.
    """
    n_pairs = angles.shape[1]
    if interleaved:
        first = slice(0, 2 * n_pairs, 2)
        second = slice(1, 2 * n_pairs, 2)
    else:
        first = slice(0, n_pairs)
        second = slice(n_pairs, 2 * n_pairs)
    out = x.astype(np.float64)
    rotated = (out[..., first] + 1j * out[..., second]) * np.exp(1j * angles.astype(np.float64))[:, None]
    out[..., first] = rotated.real
    out[..., second] = rotated.imag
    return out
