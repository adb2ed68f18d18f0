"""Signed points of a grid of 512, four values each."""

from dequant.format import Format

FORMAT = Format("iq3_s", block_size=256, block_bytes=110, code_bits=5, signed=True, grid=True, writable=False)
