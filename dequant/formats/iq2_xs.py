"""IQ2_XS takes magnitudes eight at a time from a codebook of 512, and has signs and a 4-bit scale for each 16."""

from dequant.format import Format, RandomBlocks

FORMAT = Format(
    "iq2_xs",
    block_size=256,
    block_bytes=74,
    code_bits=7,  # A codebook's value is unpacked as a signed integer of this width.
    signed=True,
    values_per_scale=16,
    grid=True,
    # Tests and the tuner use random blocks, with a typical FP16 number at each of these byte offsets.
    random_blocks=RandomBlocks(fp16_fields={0: 0.018}),
)
