"""Reference implementations of the operations in plain float64 NumPy, against which the kernels are checked."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from dequant.centred import CENTRED_FORMATS
from graphs.cache.block_key import BlockKeyLayout
from graphs.recurrent import DeltaShape


def score_offsets(
    positions: np.ndarray,
    n_keys: int,
    causal: bool,
    window: int | None,
    bias: np.ndarray | None,
    alibi: np.ndarray | None,
    two_way: range = range(0),
) -> np.ndarray:
    """Return what masks and biases add to the scores of the queries at `positions`, as [head or 1][query][key]."""
    distance = np.arange(n_keys) - positions[:, None]
    offsets = np.zeros((1, *distance.shape))
    if bias is not None:
        offsets = offsets + bias[:, :, :n_keys]
    if alibi is not None:
        offsets = offsets + alibi[:, None, None] * distance
    if causal:
        are_both_in_span = np.isin(positions, two_way)[:, None] & np.isin(np.arange(n_keys), two_way)
        offsets[:, (distance > 0) & ~are_both_in_span] = -np.inf
    if window:
        offsets[:, distance <= -window] = -np.inf
    return offsets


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
    two_way: range = range(0),
) -> tuple[np.ndarray, np.ndarray]:
    """Attend with q [query][head][channel] to k and v [key][KV head][channel]. The queries are the newest positions.

    `sinks` and `alibi` (its slopes) have one value for each head, and `bias` is [head or 1][query][key].
    The positions in `two_way` see each other, as far as the window allows.
    Return the output [query][head][channel], and the log-sum-exp of the scores [query][head].
    """
    n_queries, n_heads, head_dim = q.shape
    n_keys, n_kv_heads, _ = k.shape
    q, k, v = (array.astype(np.float64).swapaxes(0, 1) for array in (q, k, v))

    scores = (q.reshape(n_kv_heads, -1, head_dim) @ k.swapaxes(1, 2)).reshape(n_heads, n_queries, n_keys)
    scores *= head_dim**-0.5 if scale is None else scale
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    scores += score_offsets(np.arange(n_keys - n_queries, n_keys), n_keys, causal, window, bias, alibi, two_way)

    # A sink is a score that joins the softmax and has no value. The floors make a wholly masked row give zeros.
    sink = np.full((n_heads, 1, 1), -np.inf) if sinks is None else sinks.reshape(n_heads, 1, 1)
    row_max = np.maximum(np.maximum(scores.max(-1, keepdims=True), sink), -1e300)
    weights = np.exp(scores - row_max)
    row_sum = weights.sum(-1, keepdims=True) + np.exp(sink - row_max)
    out = (weights.reshape(n_kv_heads, -1, n_keys) @ v).reshape(n_heads, n_queries, -1) / np.maximum(row_sum, 1e-300)
    with np.errstate(divide="ignore"):
        lse = row_max + np.log(row_sum)
    return out.swapaxes(0, 1), lse[..., 0].T


@cache
def _hadamard(order: int) -> np.ndarray:
    """Return the orthonormal Hadamard matrix whose size is `order`, a power of two."""
    if order == 1:
        return np.ones((1, 1))
    return np.kron([[1, 1], [1, -1]], _hadamard(order // 2)) / np.sqrt(2)


def rotate(x: np.ndarray, side: str, cache_type: str) -> np.ndarray:
    """Apply llama.cpp's Hadamard rotation of a quantized cache to the last axis. `side` is "k" or "v".

    K is rotated over the largest power of two that divides the head size, and V in blocks of 64. Heads that are no
    multiple of 64 are not rotated, except K in the centred types, which are our own kv4, kv3 and kv2.
    """
    if cache_type in ("f32", "f16", "bf16"):
        return x
    head_dim = x.shape[-1]
    rotates_any_size = side == "k" and cache_type in CENTRED_FORMATS
    if head_dim % 64 and not rotates_any_size:
        return x
    order = head_dim & -head_dim if side == "k" else 64
    return (x.reshape(-1, order) @ _hadamard(order)).reshape(x.shape)


def round_index_heads(values: np.ndarray, layout: BlockKeyLayout) -> tuple[np.ndarray, np.ndarray]:
    """Round an indexer's keys or queries as `layout` says, in f32. Return [..., padded size] and scales [..., 1]."""
    padding = [(0, 0)] * (values.ndim - 1) + [(0, layout.padded_dim - layout.head_dim)]
    values = np.pad(values.astype(np.float32), padding)
    if not layout.quantized:
        return values, np.ones_like(values[..., :1])
    signs = np.sign(_hadamard(layout.rotation)).astype(np.float32)
    rotated = (values.reshape(-1, layout.rotation) @ signs).reshape(values.shape)
    peaks = np.abs(rotated).max(axis=-1, keepdims=True)
    factors = np.divide(127, peaks, out=np.zeros_like(peaks), where=peaks > 0)
    return np.rint(rotated * factors).astype(np.int8), peaks / 127


def block_key_rows(keys: np.ndarray, layout: BlockKeyLayout) -> np.ndarray:
    """Return the stored form of an indexer's keys [blocks, head size], as uint8 [blocks, `layout.key_bytes`]."""
    stored, scales = round_index_heads(keys, layout)
    return np.hstack([stored.view(np.uint8), scales.view(np.uint8)])[:, : layout.key_bytes]


def rms_norm(x: np.ndarray, weight: np.ndarray, epsilon: float) -> np.ndarray:
    x = x.astype(np.float64)
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + epsilon) * weight


def sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x.astype(np.float64)))


# The activations below are looked up by name, and all take two arguments, although only the gated ones use the second.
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
    """Compute gpt-oss's activation."""
    gate = np.minimum(gate, 7)
    return gate * sigmoid(1.702 * gate) * (np.clip(up, -7, 7) + 1)


def _causal_convolution(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Convolve each channel of x [token][channel] with its weights [tap][channel]. The last tap is the newest token."""
    padded = np.pad(x.astype(np.float64), ((len(weights) - 1, 0), (0, 0)))
    return np.sum([padded[tap : tap + len(x)] * weight for tap, weight in enumerate(weights)], axis=0)


def _l2_normalize(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.square(x).sum(-1, keepdims=True) + 1e-6)


def recurrence(
    shape: DeltaShape, x: np.ndarray, betas: np.ndarray, alphas: np.ndarray, weights: Sequence[np.ndarray]
) -> np.ndarray:
    """Run the gated delta rule, or Mamba-2's scan, over a whole sequence from an empty state.

    `x` is [token][channel], with q, k and v side by side. `betas` and `alphas` are [token][value head]. `weights` are
    the arrays of `DeltaWeights`, in the order of its fields. The result is [token][value head * value channel].

    Beta sets how strongly the delta rule writes. Alpha sets the time step, over which the state decays.
    """
    conv_weights, log_decays, step_biases = weights[:3]
    n_tokens = len(x)
    convolved = _causal_convolution(x, conv_weights)
    if shape.mamba:
        conv_biases = weights[3]
        convolved += conv_biases
    activated = convolved * sigmoid(convolved)
    key_channels = shape.key_heads * shape.key_size
    q, k, v = np.split(activated, [key_channels, 2 * key_channels], axis=1)

    # Several value heads may share one key head.
    value_heads = np.arange(shape.value_heads)
    if shape.adjacent:
        key_heads = value_heads // (shape.value_heads // shape.key_heads)
    else:
        key_heads = value_heads % shape.key_heads
    q = q.reshape(n_tokens, shape.key_heads, -1)[:, key_heads]
    k = k.reshape(n_tokens, shape.key_heads, -1)[:, key_heads]
    v = v.reshape(n_tokens, shape.value_heads, -1)
    if not shape.mamba:
        q = _l2_normalize(q) / np.sqrt(shape.key_size)
        k = _l2_normalize(k)

    time_steps = np.logaddexp(0, alphas + step_biases)  # This is softplus.
    write_strengths = time_steps if shape.mamba else sigmoid(betas)
    state = np.zeros((shape.value_heads, shape.key_size, shape.value_size))
    out = np.empty_like(v)
    for token in range(n_tokens):
        state *= np.exp(log_decays * time_steps[token])[:, None, None]
        # The delta rule writes only what the state does not yet predict for this key.
        written = v[token] if shape.mamba else v[token] - np.einsum("hk,hkv->hv", k[token], state)
        state += np.einsum("h,hk,hv->hkv", write_strengths[token], k[token], written)
        out[token] = np.einsum("hk,hkv->hv", q[token], state)
    if shape.mamba:
        skips = weights[4]
        out += v * skips[:, None]
    return out.reshape(n_tokens, -1)
