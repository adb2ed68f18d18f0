"""Q3_K has 3-bit codes, of which 4 stands for zero, and a 6-bit scale for each 16."""

from dequant.format import Format, RandomBlocks

FORMAT = Format(
    "q3_k",
    block_size=256,
    block_bytes=110,
    extra_at=108,
    code_bits=3,
    values_per_scale=16,
    zero_point=4,
    random_blocks=RandomBlocks(fp16_fields={108: 0.023}, saturable_bytes=slice(96)),
)
