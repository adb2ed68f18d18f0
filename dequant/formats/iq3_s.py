"""IQ3_S takes magnitudes four at a time from a codebook of 512, and has signs and a 4-bit scale for each 32 values."""

from dequant.format import Format, RandomBlocks

FORMAT = Format(
    "iq3_s",
    block_size=256,
    block_bytes=110,
    code_bits=5,  # A codebook's value is unpacked as a signed integer of this width.
    signed=True,
    grid=True,
    # Tests and the tuner use random blocks, with a typical FP16 number at each of these byte offsets.
    random_blocks=RandomBlocks(fp16_fields={0: 0.007}),
)
