"""IQ1_S takes values eight at a time from a ternary codebook of 2,048, and has a scale and a shift for each 32."""

from dequant.format import Format, RandomBlocks

FORMAT = Format(
    "iq1_s",
    block_size=256,
    block_bytes=50,
    code_bits=5,  # A codebook's value is unpacked as a signed integer of this width.
    signed=True,
    grid=True,
    # Tests and the tuner use random blocks, with a typical FP16 number at each of these byte offsets.
    random_blocks=RandomBlocks(fp16_fields={0: 0.13}),
)
