"""IQ2_XXS picks each eight magnitudes from a codebook of 256, and has signs and a 4-bit scale for each 32."""

from dequant.format import Format, RandomBlocks

FORMAT = Format(
    "iq2_xxs",
    block_size=256,
    block_bytes=66,
    code_bits=7,
    signed=True,
    grid=True,
    random_blocks=RandomBlocks(fp16_fields={0: 0.018}),
)
