"""Signed points of a grid of 512, eight values each."""

from dequant.format import Format

FORMAT = Format("iq2_xs", block=256, block_bytes=74, scale_run=16, code_bits=7, signed=True, grid=True, writable=False)
