"""IQ2_XXS takes magnitudes eight at a time from a codebook of 256, and has signs and a 4-bit scale for each 32."""

from dequant.format import Format, RandomBlocks

FORMAT = Format(
    "iq2_xxs",
    block_size=256,
    block_bytes=66,
    code_bits=7,  # A codebook's value is unpacked as a signed integer of this width.
    signed=True,
    grid=True,
    # Tests and the tuner use random blocks, with a typical FP16 number at each of these byte offsets.
    random_blocks=RandomBlocks(fp16_fields={0: 0.018}),
)
