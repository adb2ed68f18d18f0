"""TQ2_0 has ternary values in two bits each, and an FP16 scale for each 256."""

from dequant.format import Format, RandomBlocks

FORMAT = Format(
    "tq2_0",
    block_size=256,
    block_bytes=66,
    extra_at=64,
    code_bits=2,
    zero_point=1,
    fp16_scale=True,
    random_blocks=RandomBlocks(fp16_fields={64: 0.8}, saturable_bytes=slice(48)),
)
