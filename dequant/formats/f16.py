"""F16 is IEEE half precision."""

from dequant.format import Format

FORMAT = Format("f16", block_size=1, block_bytes=2, writable=True)
