"""The centred cache types in float64 NumPy, written from their description and not from the kernels."""

import numpy as np

GROUP = 64
_NORMAL_STEPS = {4: 0.335, 3: 0.586, 2: 0.996}


def quantize(values: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The codes, steps and centres of [group][row][head][channel]."""
    centres, top = values.mean(1, keepdims=True).astype(np.float16), 2**bits - 1
    alone = np.square(values).sum(-1, keepdims=True) < np.square(values - centres).sum(-1, keepdims=True)
    x = np.where(alone, -values, values - centres)
    usual = _NORMAL_STEPS[bits] * np.sqrt(np.square(x).mean(-1, keepdims=True)) + 1e-300
    tried = np.stack([np.floor(x / (usual * gain) + 2 ** (bits - 1)).clip(0, top) for gain in 0.8 + np.arange(16) / 40])
    fits = (x * (tried - top / 2)).sum(-1, keepdims=True) ** 2 / np.square(tried - top / 2).sum(-1, keepdims=True)
    codes = np.take_along_axis(tried, fits.argmax(0)[None], 0)[0]
    steps = np.square(x).sum(-1, keepdims=True) / ((x * (codes - top / 2)).sum(-1, keepdims=True) + 1e-300)
    return codes.astype(np.uint8), np.where(alone, -steps, steps).astype(np.float16), centres


def values_of(codes: np.ndarray, steps: np.ndarray, centres: np.ndarray, bits: int) -> np.ndarray:
    return (codes - (2**bits - 1) / 2) * steps.astype(np.float64) + centres * ~np.signbit(steps)


def _packed(codes: np.ndarray, bits: int) -> np.ndarray:
    blocks = codes.reshape(*codes.shape[:-1], -1, 32)

    def planes(values: np.ndarray, width: int) -> np.ndarray:
        """The first 4 * width codes take a byte each, and the next ones the bits above theirs."""
        parts = np.split(values, 8 // width, axis=-1)
        return sum((part << width * index for index, part in enumerate(parts[1:], 1)), parts[0])

    pieces = [planes(blocks, 4)] if bits == 4 else [planes(blocks & 3, 2), planes(blocks >> 2, 1)][: bits - 1]
    return np.concatenate(pieces, -1).reshape(*codes.shape[:-1], -1)


def random_tokens(rng: np.random.Generator, bits: int, shape: tuple[int, int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Whole groups, as the bytes of [token][head] and as the values that these stand for."""
    n_groups, (_, n_heads, size) = -(-shape[0] // GROUP), shape
    drawn = 0.8 * rng.standard_normal((n_groups, GROUP, n_heads, size)) + rng.normal(
        0, 0.6, (n_groups, 1, n_heads, size)
    )
    drawn[:, 5::9] = 0.3 * rng.standard_normal(drawn[:, 5::9].shape)  # these go without the centre
    codes, steps, centres = quantize(drawn, bits)
    shares = centres.view(np.uint8).reshape(n_groups, n_heads, GROUP, -1).swapaxes(1, 2)
    stored = np.concatenate([_packed(codes, bits), steps.view(np.uint8), shares], -1)
    return stored.reshape(n_groups * GROUP, n_heads, -1), values_of(codes, steps, centres, bits).reshape(
        -1, n_heads, size
    )
