"""Four runs of 16 4-bit floats, each with an unsigned 8-bit float for a scale."""

from dequant.format import Format

FORMAT = Format("nvfp4", block=64, block_bytes=36, code_bits=5, scale_run=16, middle=12, writable=False)
