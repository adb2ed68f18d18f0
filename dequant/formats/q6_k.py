"""Q6_K has 6-bit codes, of which 32 stands for zero, and a signed 8-bit scale for each 16 values."""

from dequant.format import Format, RandomBlocks

FORMAT = Format(
    "q6_k",
    block_size=256,
    block_bytes=210,
    extra_at=208,  # The FP16 scale lies at this offset, after the block's 32-bit words.
    code_bits=6,
    values_per_scale=16,
    zero_point=32,
    # Tests and the tuner use random blocks, with a typical FP16 number at each of these byte offsets.
    # To see that no integer sum overflows, some tests fill the `saturable_bytes`, which hold codes, with 0xFF.
    random_blocks=RandomBlocks(fp16_fields={208: 0.00073}, saturable_bytes=slice(192)),
)
