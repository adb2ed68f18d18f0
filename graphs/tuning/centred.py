"""A NumPy reference for the centred KV cache types, written from their description and not from the kernels.

kv4, kv3 and kv2 store 4, 3 and 2 bits a value. They are "centred": each group of 64 tokens has a centre, which is its
mean row, and a row is stored as its difference from that. A value is (code - middle) * step + centre, with one FP16
step for each row. A row that is nearer to zero than to the centre is stored without it, which a negative step marks.
"""

import numpy as np

# This many tokens share a centre.
GROUP = 64
_BLOCK = 32
# By bits a value: the step that suits values from a standard normal distribution, and the middle of the codes' range.
# kv2 stores two bits a value, but they decode to a code of three: see `_trellis_codes`.
_NORMAL_STEPS = {4: 0.335, 3: 0.586, 2: 0.49}
_MIDDLES = {4: 7.5, 3: 3.5, 2: 3.5}
# kv2's trellis visits the channels of a block in this order.
_RING_ORDER = np.arange(_BLOCK).reshape(8, 4).T.ravel()
_TINY = 1e-300


def _sum_of_squares(x: np.ndarray) -> np.ndarray:
    return np.square(x).sum(-1, keepdims=True)


def _nearest_codes(x: np.ndarray, middle: float) -> np.ndarray:
    """Round rows, given in steps, to codes. Try 16 step sizes, and keep for each row the codes that fit it best."""
    gains = 0.8 + np.arange(16) / 40
    candidates = np.stack([np.floor(x / gain + middle + 0.5).clip(0, 2 * middle) for gain in gains])
    levels = candidates - middle
    fits = (x * levels).sum(-1, keepdims=True) ** 2 / _sum_of_squares(levels)
    return np.take_along_axis(candidates, fits.argmax(0)[None], 0)[0]


def _trellis_codes(x: np.ndarray) -> np.ndarray:
    """Choose kv2's codes for rows that are given in steps, with the Viterbi algorithm.

    A code has three bits, of which two are stored. The high bit is stored as it is. The other stored bits of a block
    form a ring of 32, in which each three neighbours give a code's low bits: the middle one, and above it their parity.
    """
    values = x.reshape(-1, _BLOCK)[:, _RING_ORDER]
    low_bits = np.array([(three >> 1 & 1) + 2 * (three.bit_count() % 2) for three in range(8)])
    # This is the best code for each choice of three ring bits, as [block][position][three bits]. The newest ring bit is
    # the lowest. The high bit picks the nearer of the levels low_bits - 3.5 and low_bits + 0.5.
    codes = low_bits + np.where(values[..., None] > low_bits - 1.5, 4, 0)
    squared_errors = np.square(values[..., None] - (codes - 3.5))

    # A state is the latest two bits. The ring must end in the state in which it began, so each start is followed.
    path_errors = np.where(np.eye(4), 0, np.inf)[None]  # [block][first state][state]
    oldest_bits = []
    for position in range(_BLOCK):
        extended = (path_errors.repeat(2, -1) + squared_errors[:, None, position]).reshape(-1, 4, 2, 4)
        path_errors = extended.min(2)
        oldest_bits.append(extended.argmin(2))

    # Trace the best closed path backwards.
    blocks = np.arange(len(values))
    states = np.arange(4)
    first_state = path_errors[:, states, states].argmin(1)
    state = first_state
    chosen = np.empty_like(values)
    for position in reversed(range(_BLOCK)):
        three = state + 4 * oldest_bits[position][blocks, first_state, state]
        chosen[:, _RING_ORDER[position]] = codes[blocks, position, three]
        state = three >> 1
    return chosen.reshape(x.shape)


def quantize(values: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Quantize [group][token][head][channel].

    Return the codes in that shape, the steps as [group][token][head][1], and the centres as [group][1][head][channel].
    """
    middle = _MIDDLES[bits]
    centres = values.mean(1, keepdims=True).astype(np.float16)
    without_centre = _sum_of_squares(values) < _sum_of_squares(values - centres)
    # A row without the centre is negated, which its negative step undoes.
    x = np.where(without_centre, -values, values - centres)
    rms = np.sqrt(np.square(x).mean(-1, keepdims=True))
    in_steps = x / (_NORMAL_STEPS[bits] * rms + _TINY)
    codes = _trellis_codes(in_steps) if bits == 2 else _nearest_codes(in_steps, middle)
    # With this step, the stored row's dot product with the true row equals the true row's with itself.
    steps = _sum_of_squares(x) / ((x * (codes - middle)).sum(-1, keepdims=True) + _TINY)
    return codes.astype(np.uint8), np.where(without_centre, -steps, steps).astype(np.float16), centres


def values_of(codes: np.ndarray, steps: np.ndarray, centres: np.ndarray, bits: int) -> np.ndarray:
    """Dequantize what `quantize` returned."""
    return (codes - _MIDDLES[bits]) * steps.astype(np.float64) + np.where(np.signbit(steps), 0, centres)


def _pack_fields(fields: np.ndarray, width: int) -> np.ndarray:
    """Pack a block's 32 fields of `width` bits. The first 4 * width take a byte each, and later ones the bits above."""
    parts = np.split(fields, 8 // width, axis=-1)
    packed = parts[0]
    for index, part in enumerate(parts[1:], 1):
        packed = packed | part << width * index
    return packed


def _pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """Turn each row of codes into its bytes, block by block."""
    blocks = codes.reshape(*codes.shape[:-1], -1, _BLOCK)
    if bits == 4:
        planes = [_pack_fields(blocks, 4)]
    elif bits == 3:
        planes = [_pack_fields(blocks & 3, 2), _pack_fields(blocks >> 2, 1)]
    else:
        # A code's lowest bit is the ring's bit before its own.
        ring = np.roll(blocks[..., _RING_ORDER] & 1, -1, -1)
        planes = [np.packbits(ring, -1, bitorder="little"), _pack_fields(blocks >> 2, 1)]
    return np.concatenate(planes, -1).reshape(*codes.shape[:-1], -1)


def random_tokens(rng: np.random.Generator, bits: int, shape: tuple[int, int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Make whole groups of random rows, enough for `shape`, which is (tokens, heads, channels).

    Return their bytes as [token][head][byte], and the values that those stand for. A row's bytes are its codes, its
    step, and 1/64 of its group's centre.
    """
    n_tokens, n_heads, head_dim = shape
    n_groups = -(-n_tokens // GROUP)
    rows = 0.8 * rng.standard_normal((n_groups, GROUP, n_heads, head_dim))
    rows += rng.normal(0, 0.6, (n_groups, 1, n_heads, head_dim))
    # Every ninth row is small, so that it is stored without the centre.
    rows[:, 5::9] = 0.3 * rng.standard_normal(rows[:, 5::9].shape)
    codes, steps, centres = quantize(rows, bits)
    centre_bytes = centres.view(np.uint8).reshape(n_groups, n_heads, GROUP, -1).swapaxes(1, 2)
    stored = np.concatenate([_pack_codes(codes, bits), steps.view(np.uint8), centre_bytes], -1)
    values = values_of(codes, steps, centres, bits)
    return stored.reshape(n_groups * GROUP, n_heads, -1), values.reshape(-1, n_heads, head_dim)
