"""Ternary values, five to a byte, with a scale."""

from dequant.format import Format

FORMAT = Format("tq1_0", block=256, block_bytes=54, head_at=52, code_bits=2, middle=1, writable=False)
