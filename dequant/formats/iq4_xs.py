"""Eight runs of IQ4_NL's indices, each with a 6-bit scale."""

from dequant.format import Format

FORMAT = Format("iq4_xs", block_size=256, block_bytes=136, code_bits=8, signed=True, writable=False)
