"""BF16 is the upper 16 bits of a single-precision float."""

from dequant.format import Format

FORMAT = Format("bf16", block_size=1, block_bytes=2, writable=True)
