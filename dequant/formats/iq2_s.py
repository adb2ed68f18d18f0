"""Signed points of a grid of 1,024, eight values each."""

from dequant.format import Format

FORMAT = Format(
    "iq2_s", block_size=256, block_bytes=82, values_per_scale=16, code_bits=7, signed=True, grid=True, writable=False
)
