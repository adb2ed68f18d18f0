"""Points of a ternary grid of 2,048, eight values each, shifted by an eighth."""

from dequant.format import Format

FORMAT = Format("iq1_s", block_size=256, block_bytes=50, code_bits=5, signed=True, grid=True, writable=False)
