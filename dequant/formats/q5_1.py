"""Q5_1 has 5-bit codes, and an FP16 scale and minimum for each 32 values."""

from dequant.format import Format, RandomBlocks

FORMAT = Format(
    "q5_1",
    block_size=32,
    block_bytes=24,
    code_bits=5,
    fp16_scale=True,
    writable=True,  # It has a quantizer too, so the KV cache can use it.
    # Tests and the tuner use random blocks, with a typical FP16 number at each of these byte offsets.
    random_blocks=RandomBlocks(fp16_fields={0: 0.11, 2: -1.7}),
)
