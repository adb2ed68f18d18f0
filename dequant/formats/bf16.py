"""The upper half of a single-precision float."""

from dequant.format import Format

FORMAT = Format("bf16", block_size=1, block_bytes=2)
