"""Q2_0 has 2-bit codes for the levels -1, 0, 1 and 2, and an FP16 scale for each 64 values."""

import numpy as np

from dequant.format import Format, RandomBlocks


def _dequantize(blocks: np.ndarray) -> np.ndarray:
    """Turn uint8 [blocks, 18] into float32 [blocks, 64]. The `gguf` package cannot do that for this type."""
    scales = blocks[:, :2].copy().view(np.float16).astype(np.float32)
    codes = (blocks[:, 2:, None] >> np.array([0, 2, 4, 6], np.uint8)) & 3
    return (codes.reshape(-1, 64).astype(np.float32) - 1) * scales


FORMAT = Format(
    "q2_0",
    block_size=64,
    block_bytes=18,
    code_bits=2,
    zero_point=1,
    fp16_scale=True,
    # Tests and the tuner use random blocks, with a typical FP16 number at each of these byte offsets.
    random_blocks=RandomBlocks(fp16_fields={0: 0.8}),
    reference=_dequantize,
)
