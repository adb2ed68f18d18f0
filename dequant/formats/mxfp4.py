"""4-bit floats that share a power of two."""

from dequant.format import Format

FORMAT = Format("mxfp4", block=32, block_bytes=17, code_bits=5, middle=12, writable=False)
