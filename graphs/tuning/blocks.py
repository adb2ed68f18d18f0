"""Values in GGUF's block formats, made and read by the `gguf` package rather than by our own code."""

from typing import Any

import numpy as np

# For each type: the offsets of a block's halves, with values that give random codes a mean near 0 and a spread near 1.
_HALVES = {
    "q4_0": {0: 0.22},
    "q4_1": {0: 0.22, 2: -1.6},
    "q5_0": {0: 0.11},
    "q5_1": {0: 0.11, 2: -1.7},
    "q8_0": {0: 0.0135},
    "iq4_nl": {0: 0.015},
    "q4_k": {0: 0.0039, 2: 0.029},
    "q5_k": {0: 0.0019, 2: 0.029},
    "q6_k": {208: 0.00073},
    "q2_k": {80: 0.07, 82: 0.105},
    "q3_k": {108: 0.023},
    "iq4_xs": {0: 0.00078},
    "tq1_0": {52: 1.2},
    "tq2_0": {64: 0.8},
    "iq1_s": {0: 0.13},
    "iq2_xxs": {0: 0.018},
    "iq2_xs": {0: 0.018},
    "iq2_s": {0: 0.018},
    "iq3_xxs": {0: 0.0066},
    "iq3_s": {0: 0.007},
}
_OTHER_SCALES = ("mxfp4", "nvfp4", "iq1_m")


def _gguf() -> Any:
    import gguf  # slow to import, and most starts make no trial

    return gguf


def _type(name: str) -> Any:
    return _gguf().GGMLQuantizationType[name.upper()]


def quantize(values: np.ndarray, name: str) -> np.ndarray:
    """Rows of bytes."""
    return np.ascontiguousarray(_gguf().quants.quantize(np.ascontiguousarray(values, np.float32), _type(name))).view(
        np.uint8
    )


def dequantize(blocks: np.ndarray, name: str) -> np.ndarray:
    return _gguf().quants.dequantize(blocks, _type(name))


def _set_other_scales(blocks: np.ndarray, name: str, gain: np.ndarray) -> None:
    if name == "mxfp4":
        blocks[:, :1] = np.rint(np.log2(gain) + 125.5)
    elif name == "nvfp4":
        blocks[:, :4] = np.clip(8 * np.log2(gain) + 36 + blocks[:, :4] % 16, 1, 126)
    else:
        nibbles = (0.13 * gain).astype(np.float16).view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4


def random_blocks(rng: np.random.Generator, name: str, n_rows: int, width: int, spread: float = 1.0) -> np.ndarray:
    """Rows of bytes with every code equally likely. It needs no quantizer, so it serves the K-quants too."""
    if name not in (*_HALVES, *_OTHER_SCALES):
        return quantize(spread * rng.standard_normal((n_rows, width), np.float32), name)
    block, block_bytes = _gguf().GGML_QUANT_SIZES[_type(name)]
    count = n_rows * width // block
    blocks = np.frombuffer(bytearray(rng.bytes(count * block_bytes)), np.uint8).reshape(count, block_bytes)
    gain = spread * (0.5 + rng.random((count, 1), np.float32))
    if name in _OTHER_SCALES:
        _set_other_scales(blocks, name, gain)
        return blocks.reshape(n_rows, -1)
    if len(_HALVES[name]) == 1:
        gain *= rng.choice(np.array([-1, 1], np.float32), (count, 1))
    for offset, value in _HALVES[name].items():
        blocks[:, offset : offset + 2] = (gain * value).astype(np.float16).view(np.uint8)
    return blocks.reshape(n_rows, -1)


def storable(rng: np.random.Generator, name: str, shape: tuple[int, ...], spread: float = 1.0) -> np.ndarray:
    """Random values that quantizing to `name` leaves as they are, even after a little rounding."""
    if name != "iq4_nl":
        return dequantize(quantize(spread * rng.standard_normal(shape, np.float32), name), name)
    blocks = random_blocks(rng, name, int(np.prod(shape)) // 32, 32, spread)
    blocks[:, 2] &= 0xF0  # each block's extreme value has the lowest level, as after quantizing
    return dequantize(blocks, name).reshape(shape)
