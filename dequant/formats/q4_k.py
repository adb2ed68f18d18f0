"""Q4_K has 4-bit codes, and a 6-bit scale and minimum for each 32 values."""

from dequant.format import Format, RandomBlocks

FORMAT = Format(
    "q4_k",
    block_size=256,
    block_bytes=144,
    code_bits=4,
    # Tests and the tuner use random blocks, with a typical FP16 number at each of these byte offsets.
    random_blocks=RandomBlocks(fp16_fields={0: 0.0039, 2: 0.029}),
)
