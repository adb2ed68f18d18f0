"""Sixteen runs of 16 3-bit codes around 4, each with a 6-bit scale."""

from dequant.format import Format

FORMAT = Format("q3_k", block=256, block_bytes=110, head_at=108, code_bits=3, scale_run=16, middle=4, writable=False)
