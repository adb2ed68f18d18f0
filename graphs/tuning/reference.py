"""The operations in plain float64 NumPy."""

from functools import cache

import numpy as np

from dequant.centred import CENTRED_FORMATS


def attention(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    sinks: np.ndarray | None = None,
    bias: np.ndarray | None = None,
    softcap: float | None = None,
    alibi: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The output and log-sum-exp of the newest queries, over every key that the sequence ever had."""
    (n_queries, n_heads, size), (n_keys, n_kv_heads, _) = q.shape, k.shape
    q, k, v = (array.astype(np.float64).swapaxes(0, 1) for array in (q, k, v))
    scores = (q.reshape(n_kv_heads, -1, size) @ k.swapaxes(1, 2)).reshape(n_heads, n_queries, n_keys)
    scores *= size**-0.5 if scale is None else scale
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    distance = np.arange(n_keys) - np.arange(n_keys - n_queries, n_keys)[:, None]
    if bias is not None:
        scores += bias[:, :, :n_keys]
    if alibi is not None:
        scores += alibi[:, None, None] * distance
    scores[:, (causal & (distance > 0)) | (distance <= -(window or np.inf))] = -np.inf
    sink = np.full((n_heads, 1, 1), -np.inf) if sinks is None else sinks.reshape(n_heads, 1, 1)
    top = np.maximum(np.maximum(scores.max(-1, keepdims=True), sink), -1e300)
    weights = np.exp(scores - top)
    total = weights.sum(-1, keepdims=True) + np.exp(sink - top)
    out = (weights.reshape(n_kv_heads, -1, n_keys) @ v).reshape(n_heads, n_queries, -1) / np.maximum(total, 1e-300)
    with np.errstate(divide="ignore"):
        return out.swapaxes(0, 1), (top + np.log(total))[..., 0].T


@cache
def _hadamard(order: int) -> np.ndarray:
    return np.kron([[1, 1], [1, -1]], _hadamard(order // 2)) / np.sqrt(2) if order > 1 else np.ones((1, 1))


def rotate(x: np.ndarray, side: str, cache_type: str) -> np.ndarray:
    """llama.cpp's rotation of a quantized cache: K over the largest power of two that divides it, V in blocks of 64.
    A centred type turns K at any size."""
    size = x.shape[-1]
    if (size % 64 and not (side == "k" and cache_type in CENTRED_FORMATS)) or cache_type in ("f32", "f16", "bf16"):
        return x
    order = size & -size if side == "k" else 64
    return (x.reshape(-1, order) @ _hadamard(order)).reshape(x.shape)


def rms_norm(x: np.ndarray, weight: np.ndarray, epsilon: float) -> np.ndarray:
    x = x.astype(np.float64)
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + epsilon) * weight


def sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x.astype(np.float64)))


def swiglu(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    return gate * sigmoid(gate) * up


def geglu(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    gate = gate.astype(np.float64)
    return gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * up


def clamped_swiglu(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    gate = np.minimum(gate, 7)
    return gate * sigmoid(1.702 * gate) * (np.clip(up, -7, 7) + 1)


def delta_net(
    x: np.ndarray, taps: np.ndarray, decays: np.ndarray, rates: np.ndarray, keys: tuple[int, int]
) -> np.ndarray:
    """A whole sequence from an empty state. `keys` is the number of key heads and their size."""
    (n_tokens, n_heads), padded = decays.shape, np.pad(x.astype(np.float64), ((len(taps) - 1, 0), (0, 0)))
    mixed = np.sum([padded[i : i + n_tokens] * weights for i, weights in enumerate(taps)], axis=0)
    q, k, v = np.split(swiglu(mixed, np.ones(1)), np.array([1, 2]) * keys[0] * keys[1], axis=1)
    q, k = (np.tile(side.reshape(n_tokens, *keys), (1, n_heads // keys[0], 1)) for side in (q, k))
    q, k = (side / np.sqrt(np.square(side).sum(-1, keepdims=True) + 1e-6) for side in (q, k))
    v = v.reshape(n_tokens, n_heads, -1)
    state, out = np.zeros((n_heads, keys[1], v.shape[2])), np.empty_like(v)
    for t in range(n_tokens):
        state *= decays[t, :, None, None]
        surprise = v[t] - np.einsum("hk,hkv->hv", k[t], state)
        state += np.einsum("h,hk,hv->hkv", rates[t], k[t], surprise)
        out[t] = np.einsum("hk,hkv->hv", q[t], state) / np.sqrt(keys[1])
    return out.reshape(n_tokens, -1)
