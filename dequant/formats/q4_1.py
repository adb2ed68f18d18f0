"""4-bit codes with a scale and a minimum."""

from dequant.format import Format

FORMAT = Format("q4_1", block_size=32, block_bytes=20, code_bits=4)
