"""Q1_0 has one bit for each value, which is its sign, and an FP16 scale for each 128 values."""

import numpy as np

from dequant.format import Format, RandomBlocks


def _dequantize(blocks: np.ndarray) -> np.ndarray:
    """Turn uint8 [blocks, 18] into float32 [blocks, 128]. The `gguf` package cannot do that for this type."""
    scales = blocks[:, :2].copy().view(np.float16).astype(np.float32)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little")
    return np.where(bits == 1, scales, -scales)


FORMAT = Format(
    "q1_0",
    block_size=128,
    block_bytes=18,
    code_bits=2,  # The reader doubles each bit, so that the zero point is a whole number.
    zero_point=1,
    fp16_scale=True,
    # Tests and the tuner use random blocks, with a typical FP16 number at each of these byte offsets.
    random_blocks=RandomBlocks(fp16_fields={0: 1.0}),
    reference=_dequantize,
)
