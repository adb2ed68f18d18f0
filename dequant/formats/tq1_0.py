"""TQ1_0 has ternary values, mostly five to a byte, and an FP16 scale for each 256 values."""

from dequant.format import Format, RandomBlocks

FORMAT = Format(
    "tq1_0",
    block_size=256,
    block_bytes=54,
    extra_at=52,  # The FP16 scale lies at this offset, after the block's 32-bit words.
    code_bits=2,  # The values -1, 0 and 1 are unpacked as the codes 0, 1 and 2.
    zero_point=1,
    fp16_scale=True,
    # Tests and the tuner use random blocks, with a typical FP16 number at each of these byte offsets.
    # To see that no integer sum overflows, some tests fill the `saturable_bytes`, which hold codes, with 0xFF.
    random_blocks=RandomBlocks(fp16_fields={52: 1.2}, saturable_bytes=slice(48)),
)
