"""4-bit floats that share a power of two."""

from dequant.format import Format

FORMAT = Format("mxfp4", block_size=32, block_bytes=17, code_bits=5, zero_point=12, writable=False)
