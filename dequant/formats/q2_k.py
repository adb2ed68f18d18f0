"""Sixteen runs of 16 2-bit codes, each with a 4-bit scale and minimum."""

from dequant.format import Format

FORMAT = Format("q2_k", block_size=256, block_bytes=84, code_bits=2, values_per_scale=16, writable=False)
