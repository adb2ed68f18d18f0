"""Sixteen runs of 16 3-bit codes around 4, each with a 6-bit scale."""

from dequant.format import Format

FORMAT = Format(
    "q3_k",
    block_size=256,
    block_bytes=110,
    extra_at=108,
    code_bits=3,
    values_per_scale=16,
    zero_point=4,
    writable=False,
)
