"""The centred cache types in float64 NumPy, written from their description and not from the kernels."""

import numpy as np

GROUP = 64
_NORMAL_STEPS = {4: 0.335, 3: 0.586, 2: 0.49}
_MIDDLES = {4: 7.5, 3: 3.5, 2: 3.5}
_RING_ORDER = np.arange(32).reshape(8, 4).T.ravel()  # the channels of a block, as kv2's trellis passes them


def _nearest_codes(x: np.ndarray, middle: float) -> np.ndarray:
    tried = np.stack([np.floor(x / gain + middle + 0.5).clip(0, 2 * middle) for gain in 0.8 + np.arange(16) / 40])
    fits = (x * (tried - middle)).sum(-1, keepdims=True) ** 2 / np.square(tried - middle).sum(-1, keepdims=True)
    return np.take_along_axis(tried, fits.argmax(0)[None], 0)[0]


def _trellis_codes(x: np.ndarray) -> np.ndarray:
    """Three neighbours in a ring of 32 bits give a code's low bits: the middle one, and above it their parity."""
    values, states = x.reshape(-1, 32)[:, _RING_ORDER], np.arange(4)
    lows = np.array([(three >> 1 & 1) + 2 * (three.bit_count() % 2) for three in range(8)])
    codes = lows + 4 * (values[..., None] > lows - 1.5)  # [block][place][three bits, the newest lowest]
    errors, oldest = np.where(np.eye(4), 0, np.inf)[None], []  # [block][first state][latest two bits]
    for squares in np.square(values[..., None] - (codes - 3.5)).swapaxes(0, 1):
        ways = (errors.repeat(2, -1) + squares[:, None]).reshape(-1, 4, 2, 4)
        errors = ways.min(2)
        oldest.append(ways.argmin(2))
    blocks, chosen = np.arange(len(values)), np.empty_like(values)
    state = first = errors[:, states, states].argmin(1)
    for place in reversed(range(32)):
        three = state + 4 * oldest[place][blocks, first, state]
        chosen[:, _RING_ORDER[place]], state = codes[blocks, place, three], three >> 1
    return chosen.reshape(x.shape)


def quantize(values: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The codes, steps and centres of [group][row][head][channel]."""
    centres, middle = values.mean(1, keepdims=True).astype(np.float16), _MIDDLES[bits]
    alone = np.square(values).sum(-1, keepdims=True) < np.square(values - centres).sum(-1, keepdims=True)
    x = np.where(alone, -values, values - centres)
    in_steps = x / (_NORMAL_STEPS[bits] * np.sqrt(np.square(x).mean(-1, keepdims=True)) + 1e-300)
    codes = _trellis_codes(in_steps) if bits == 2 else _nearest_codes(in_steps, middle)
    steps = np.square(x).sum(-1, keepdims=True) / ((x * (codes - middle)).sum(-1, keepdims=True) + 1e-300)
    return codes.astype(np.uint8), np.where(alone, -steps, steps).astype(np.float16), centres


def values_of(codes: np.ndarray, steps: np.ndarray, centres: np.ndarray, bits: int) -> np.ndarray:
    return (codes - _MIDDLES[bits]) * steps.astype(np.float64) + centres * ~np.signbit(steps)


def _packed(codes: np.ndarray, bits: int) -> np.ndarray:
    blocks = codes.reshape(*codes.shape[:-1], -1, 32)

    def planes(values: np.ndarray, width: int) -> np.ndarray:
        """The first 4 * width codes take a byte each, and the next ones the bits above theirs."""
        parts = np.split(values, 8 // width, axis=-1)
        return sum((part << width * index for index, part in enumerate(parts[1:], 1)), parts[0])

    pieces = [planes(blocks, 4)] if bits == 4 else [planes(blocks & 3, 2), planes(blocks >> 2, 1)]
    if bits == 2:
        pieces[0] = np.packbits(np.roll(blocks[..., _RING_ORDER] & 1, -1, -1), -1, bitorder="little")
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
