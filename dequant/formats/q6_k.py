"""Sixteen runs of 16 6-bit codes around 32, each with an 8-bit scale."""

from dequant.format import Format

FORMAT = Format(
    "q6_k",
    block_size=256,
    block_bytes=210,
    extra_at=208,
    code_bits=6,
    values_per_scale=16,
    zero_point=32,
    writable=False,
)
