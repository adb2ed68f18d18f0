"""IEEE half precision."""

from dequant.format import Format

FORMAT = Format("f16", block=1, block_bytes=2)
