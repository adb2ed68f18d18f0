"""IQ1_S picks each eight values from a ternary codebook of 2,048, and has a scale and a shift for each 32."""

from dequant.format import Format, RandomBlocks

FORMAT = Format(
    "iq1_s",
    block_size=256,
    block_bytes=50,
    code_bits=5,
    signed=True,
    grid=True,
    random_blocks=RandomBlocks(fp16_fields={0: 0.13}),
)
