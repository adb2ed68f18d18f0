"""IQ1_S's grid, with a shift for each point and a scale for each two."""

from dequant.format import Format

FORMAT = Format(
    "iq1_m", block_size=256, block_bytes=56, values_per_scale=16, code_bits=5, signed=True, grid=True, writable=False
)
