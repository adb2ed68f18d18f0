"""Ternary values in two bits each, with a scale."""

from dequant.format import Format

FORMAT = Format("tq2_0", block_size=256, block_bytes=66, extra_at=64, code_bits=2, zero_point=1, writable=False)
