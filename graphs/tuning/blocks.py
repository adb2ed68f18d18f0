"""Makes and reads weights in ggml's block formats on the host, as the reference for our kernels.

The `gguf` package does the work, so that the reference shares no code with the kernels. Formats are given by name.
"""

from typing import Any

import numpy as np

from dequant import FORMATS


def _gguf() -> Any:
    import gguf  # It is slow to import, and most runs tune nothing.

    return gguf


def _ggml_type(name: str) -> Any:
    return _gguf().GGMLQuantizationType[name.upper()]


def quantize(values: np.ndarray, name: str) -> np.ndarray:
    """Turn [..., width] values into uint8 [..., row bytes]."""
    values = np.ascontiguousarray(values, np.float32)
    own_quantizer = FORMATS[name].reference_quantizer
    quantized = own_quantizer(values) if own_quantizer else _gguf().quants.quantize(values, _ggml_type(name))
    return np.ascontiguousarray(quantized).view(np.uint8)


def dequantize(blocks: np.ndarray, name: str) -> np.ndarray:
    """Turn uint8 [..., row bytes] into float32 [..., width]. If `gguf` lacks the format, its `reference` is used."""
    format = FORMATS[name]
    if format.reference is None:
        return _gguf().quants.dequantize(blocks, _ggml_type(name))
    values = format.reference(blocks.reshape(-1, format.block_bytes))
    return values.reshape(*blocks.shape[:-1], -1)


def random_blocks(rng: np.random.Generator, name: str, n_rows: int, width: int, spread: float = 1.0) -> np.ndarray:
    """Return uint8 [n_rows, row bytes] whose values have a standard deviation near `spread`.

    Every code is equally likely. That needs no quantizer, so it serves the K-quants too.
    """
    format = FORMATS[name]
    if not format.quantized:
        return quantize(spread * rng.standard_normal((n_rows, width), np.float32), name)
    n_blocks = n_rows * width // format.block_size
    random_bytes = bytearray(rng.bytes(n_blocks * format.block_bytes))
    blocks = np.frombuffer(random_bytes, np.uint8).reshape(n_blocks, format.block_bytes)
    gain = spread * (0.5 + rng.random((n_blocks, 1), np.float32))

    recipe = format.random_blocks
    if recipe.set_scales:
        recipe.set_scales(blocks, gain)
    if len(recipe.fp16_fields) == 1:
        # A scale that comes without a minimum can have either sign.
        gain *= rng.choice(np.array([-1, 1], np.float32), (n_blocks, 1))
    for offset, typical_value in recipe.fp16_fields.items():
        blocks[:, offset : offset + 2] = (gain * typical_value).astype(np.float16).view(np.uint8)
    return blocks.reshape(n_rows, -1)


def storable(rng: np.random.Generator, name: str, shape: tuple[int, ...], spread: float = 1.0) -> np.ndarray:
    """Return random values that quantizing to `name` leaves as they are, even after a little rounding."""
    if name != "iq4_nl":
        return dequantize(quantize(spread * rng.standard_normal(shape, np.float32), name), name)
    # `gguf` cannot quantize IQ4_NL, so random blocks are used. A quantizer gives the lowest level to a block's largest
    # magnitude. It finds the same scale again only if that level occurs, so each block's first code is set to 0.
    blocks = random_blocks(rng, name, int(np.prod(shape)) // 32, 32, spread)
    blocks[:, 2] &= 0xF0
    return dequantize(blocks, name).reshape(shape)
