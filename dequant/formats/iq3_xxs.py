"""IQ3_XXS picks each four magnitudes from a codebook of 256, and has signs and a 4-bit scale for each 32."""

from dequant.format import Format, RandomBlocks

FORMAT = Format(
    "iq3_xxs",
    block_size=256,
    block_bytes=98,
    code_bits=7,
    signed=True,
    grid=True,
    random_blocks=RandomBlocks(fp16_fields={0: 0.0066}),
)
