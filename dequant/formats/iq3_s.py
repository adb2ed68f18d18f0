"""IQ3_S picks each four magnitudes from a codebook of 512, and has signs and a 4-bit scale for each 32."""

from dequant.format import Format, RandomBlocks

FORMAT = Format(
    "iq3_s",
    block_size=256,
    block_bytes=110,
    code_bits=5,
    signed=True,
    grid=True,
    random_blocks=RandomBlocks(fp16_fields={0: 0.007}),
)
