"""5-bit codes around 16, with a scale."""

from dequant.format import Format

FORMAT = Format("q5_0", block_size=32, block_bytes=22, code_bits=5, zero_point=16)
