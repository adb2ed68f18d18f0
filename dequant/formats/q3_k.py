"""Q3_K has 3-bit codes, of which 4 stands for zero, and a 6-bit scale for each 16 values."""

from dequant.format import Format, RandomBlocks

FORMAT = Format(
    "q3_k",
    block_size=256,
    block_bytes=110,
    extra_at=108,  # The FP16 scale lies at this offset, after the block's 32-bit words.
    code_bits=3,
    values_per_scale=16,
    zero_point=4,
    # Tests and the tuner use random blocks, with a typical FP16 number at each of these byte offsets.
    # To see that no integer sum overflows, some tests fill the `saturable_bytes`, which hold codes, with 0xFF.
    random_blocks=RandomBlocks(fp16_fields={108: 0.023}, saturable_bytes=slice(96)),
)
