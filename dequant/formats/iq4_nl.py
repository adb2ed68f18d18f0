"""4-bit indices into a table of unevenly spaced levels, with a scale."""

from dequant.format import Format

FORMAT = Format("iq4_nl", block_size=32, block_bytes=18, code_bits=8, signed=True)
