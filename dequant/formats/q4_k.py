"""Eight runs of 4-bit codes, each with a 6-bit scale and minimum."""

from dequant.format import Format

FORMAT = Format("q4_k", block_size=256, block_bytes=144, code_bits=4, writable=False)
