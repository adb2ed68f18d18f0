"""5-bit codes with a scale and a minimum."""

from dequant.format import Format

FORMAT = Format("q5_1", block_size=32, block_bytes=24, code_bits=5)
