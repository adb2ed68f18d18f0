"""4-bit codes around 8, with a scale."""

from dequant.format import Format

FORMAT = Format("q4_0", block=32, block_bytes=18, code_bits=4, middle=8)
