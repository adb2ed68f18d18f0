"""4-bit codes around 8, with a scale."""

from dequant.format import Format

FORMAT = Format("q4_0", block_size=32, block_bytes=18, code_bits=4, zero_point=8)
