"""Signed points of a grid of 256, eight values each."""

from dequant.format import Format

FORMAT = Format("iq2_xxs", block_size=256, block_bytes=66, code_bits=7, signed=True, grid=True, writable=False)
