"""Sixteen runs of 16 6-bit codes around 32, each with an 8-bit scale."""

from dequant.format import Format

FORMAT = Format("q6_k", block=256, block_bytes=210, head_at=208, code_bits=6, scale_run=16, middle=32, writable=False)
