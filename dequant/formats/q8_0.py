"""Signed 8-bit codes with a scale."""

from dequant.format import Format

FORMAT = Format("q8_0", block_size=32, block_bytes=34, code_bits=8, signed=True)
