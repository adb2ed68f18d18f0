"""Q6_K has 6-bit codes, of which 32 stands for zero, and a signed 8-bit scale for each 16."""

from dequant.format import Format, RandomBlocks

FORMAT = Format(
    "q6_k",
    block_size=256,
    block_bytes=210,
    extra_at=208,
    code_bits=6,
    values_per_scale=16,
    zero_point=32,
    random_blocks=RandomBlocks(fp16_fields={208: 0.00073}, saturable_bytes=slice(192)),
)
