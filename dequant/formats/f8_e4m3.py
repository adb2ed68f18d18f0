"""F8_E4M3 is an 8-bit float with 4 bits of exponent and 3 of mantissa. It reaches 448, and has NaN but no infinity.

It has no blocks. A file may bring a matrix into that range with a `.scale` tensor, which multiplies the results.
"""

import numpy as np

from dequant.format import Format

_LARGEST = 448


def _dtype() -> np.dtype:
    import ml_dtypes  # This takes half a second, which only a use of this format should pay.

    return np.dtype(ml_dtypes.float8_e4m3fn)


def _dequantize(blocks: np.ndarray) -> np.ndarray:
    """Turn uint8 [values, 1] into float32 [values, 1]. The `gguf` package cannot do that for this type."""
    return blocks.view(_dtype()).astype(np.float32)


def _quantize(values: np.ndarray) -> np.ndarray:
    """Round float32 values to a byte each. Those that are too large saturate, as they do in ggml."""
    return np.clip(values, -_LARGEST, _LARGEST).astype(_dtype()).view(np.uint8)


FORMAT = Format("f8_e4m3", block_size=1, block_bytes=1, reference=_dequantize, reference_quantizer=_quantize)
