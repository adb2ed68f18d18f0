"""Signed points of a grid of 1,024, eight values each."""

from dequant.format import Format

FORMAT = Format("iq2_s", block=256, block_bytes=82, scale_run=16, code_bits=7, signed=True, grid=True, writable=False)
