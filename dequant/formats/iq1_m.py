"""IQ1_M takes values eight at a time from IQ1_S's ternary codebook, with a shift for each 8 and a scale for each 16."""

import numpy as np

from dequant.format import Format, RandomBlocks


def _set_random_scales(blocks: np.ndarray, gain: np.ndarray) -> None:
    """Set each block's FP16 factor, so that its random values are about as large as its `gain`.

    The factor's bits are spread over the high nibbles of bytes 49, 51, 53 and 55.
    """
    factor_bits = (0.13 * gain).astype(np.float16).view(np.uint16)
    nibbles = (factor_bits >> np.arange(0, 16, 4)) & 15
    blocks[:, 49::2] = (blocks[:, 49::2] & 15) | (nibbles << 4)


FORMAT = Format(
    "iq1_m",
    block_size=256,
    block_bytes=56,
    code_bits=5,  # A codebook's value is unpacked as a signed integer of this width.
    signed=True,
    values_per_scale=16,
    grid=True,
    # Tests and the tuner use random blocks, whose scales are set by the function above.
    # To see that no integer sum overflows, some tests fill the `saturable_bytes`, which hold codes, with 0xFF.
    random_blocks=RandomBlocks(set_scales=_set_random_scales, saturable_bytes=slice(48)),
)
