"""Ternary values, five to a byte, with a scale."""

from dequant.format import Format

FORMAT = Format("tq1_0", block_size=256, block_bytes=54, extra_at=52, code_bits=2, zero_point=1, writable=False)
