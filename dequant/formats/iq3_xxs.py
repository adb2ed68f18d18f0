"""Signed points of a grid of 256, four values each."""

from dequant.format import Format

FORMAT = Format("iq3_xxs", block_size=256, block_bytes=98, code_bits=7, signed=True, grid=True, writable=False)
