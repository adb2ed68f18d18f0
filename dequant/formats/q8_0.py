"""Q8_0 has signed 8-bit codes, and an FP16 scale for each 32 values."""

from dequant.format import Format, RandomBlocks

FORMAT = Format(
    "q8_0",
    block_size=32,
    block_bytes=34,
    code_bits=8,
    signed=True,
    fp16_scale=True,
    writable=True,  # It has a quantizer too, so the KV cache can use it.
    # Tests and the tuner use random blocks, with a typical FP16 number at each of these byte offsets.
    random_blocks=RandomBlocks(fp16_fields={0: 0.0135}),
)
