"""Q2_K has 2-bit codes, and a 4-bit scale and minimum for each 16 values."""

from dequant.format import Format, RandomBlocks

FORMAT = Format(
    "q2_k",
    block_size=256,
    block_bytes=84,
    code_bits=2,
    values_per_scale=16,
    # Tests and the tuner use random blocks, with a typical FP16 number at each of these byte offsets.
    # To see that no integer sum overflows, some tests fill the `saturable_bytes` (all but those numbers) with 0xFF.
    random_blocks=RandomBlocks(fp16_fields={80: 0.07, 82: 0.105}, saturable_bytes=slice(80)),
)
