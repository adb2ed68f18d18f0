"""TQ1_0 has ternary values, five to a byte, and an FP16 scale for each 256."""

from dequant.format import Format, RandomBlocks

FORMAT = Format(
    "tq1_0",
    block_size=256,
    block_bytes=54,
    extra_at=52,
    code_bits=2,
    zero_point=1,
    fp16_scale=True,
    random_blocks=RandomBlocks(fp16_fields={52: 1.2}, saturable_bytes=slice(48)),
)
