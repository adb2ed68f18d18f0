"""Four runs of 16 4-bit floats, each with an unsigned 8-bit float for a scale."""

from dequant.format import Format

FORMAT = Format("nvfp4", block_size=64, block_bytes=36, code_bits=5, values_per_scale=16, zero_point=12, writable=False)
