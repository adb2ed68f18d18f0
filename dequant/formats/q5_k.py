"""Q5_K has 5-bit codes, and a 6-bit scale and minimum for each 32 values."""

from dequant.format import Format, RandomBlocks

FORMAT = Format(
    "q5_k",
    block_size=256,
    block_bytes=176,
    code_bits=5,
    # Tests and the tuner use random blocks, with a typical FP16 number at each of these byte offsets.
    random_blocks=RandomBlocks(fp16_fields={0: 0.0019, 2: 0.029}),
)
