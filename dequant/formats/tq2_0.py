"""Ternary values in two bits each, with a scale."""

from dequant.format import Format

FORMAT = Format("tq2_0", block=256, block_bytes=66, head_at=64, code_bits=2, middle=1, writable=False)
