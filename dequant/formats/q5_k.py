"""Eight runs of 5-bit codes, each with a 6-bit scale and minimum."""

from dequant.format import Format

FORMAT = Format("q5_k", block_size=256, block_bytes=176, code_bits=5, writable=False)
