"""IQ2_XS picks each eight magnitudes from a codebook of 512, and has signs and a 4-bit scale for each 16."""

from dequant.format import Format, RandomBlocks

FORMAT = Format(
    "iq2_xs",
    block_size=256,
    block_bytes=74,
    code_bits=7,
    signed=True,
    values_per_scale=16,
    grid=True,
    random_blocks=RandomBlocks(fp16_fields={0: 0.018}),
)
