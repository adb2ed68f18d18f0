"""The operations in plain float64 NumPy."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from dequant.centred import CENTRED_FORMATS
from graphs.recurrent import DeltaShape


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


def squared_relu(x: np.ndarray, unused: np.ndarray) -> np.ndarray:
    return np.square(np.maximum(x, 0).astype(np.float64))


def gelu(x: np.ndarray, unused: np.ndarray) -> np.ndarray:
    return x * np.vectorize(math.erfc)(-x.astype(np.float64) / math.sqrt(2)) / 2


def geglu(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    gate = gate.astype(np.float64)
    return gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * up


def clamped_swiglu(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    gate = np.minimum(gate, 7)
    return gate * sigmoid(1.702 * gate) * (np.clip(up, -7, 7) + 1)


def recurrence(
    shape: DeltaShape, x: np.ndarray, betas: np.ndarray, alphas: np.ndarray, weights: Sequence[np.ndarray]
) -> np.ndarray:
    """A whole sequence from an empty state. `weights` are the values of `DeltaWeights`."""
    (taps, decays, step_biases, *of_mamba), n_tokens = weights, len(x)
    padded, steps = np.pad(x.astype(np.float64), ((shape.taps - 1, 0), (0, 0))), np.logaddexp(0, alphas + step_biases)
    mixed = np.sum([padded[i : i + n_tokens] * tap for i, tap in enumerate(taps)], axis=0)
    mixed += of_mamba[0] if shape.mamba else 0
    q, k, v = np.split(swiglu(mixed, np.ones(1)), np.array([1, 2]) * shape.key_heads * shape.key_size, axis=1)
    heads = np.arange(shape.value_heads)
    partners = heads // (shape.value_heads // shape.key_heads) if shape.adjacent else heads % shape.key_heads
    q, k = (side.reshape(n_tokens, shape.key_heads, -1)[:, partners] for side in (q, k))
    if not shape.mamba:
        q, k = (side / np.sqrt(np.square(side).sum(-1, keepdims=True) + 1e-6) for side in (q, k))
        q /= np.sqrt(shape.key_size)
    v, rates = v.reshape(n_tokens, shape.value_heads, -1), steps if shape.mamba else sigmoid(betas)
    state, out = np.zeros((shape.value_heads, shape.key_size, shape.value_size)), np.empty_like(v)
    for t in range(n_tokens):
        state *= np.exp(decays * steps[t])[:, None, None]
        news = v[t] if shape.mamba else v[t] - np.einsum("hk,hkv->hv", k[t], state)
        state += np.einsum("h,hk,hv->hkv", rates[t], k[t], news)
        out[t] = np.einsum("hk,hkv->hv", q[t], state)
    return (out + v * of_mamba[1][:, None] if shape.mamba else out).reshape(n_tokens, -1)
