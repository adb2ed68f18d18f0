"""F32 is IEEE single precision."""

from dequant.format import Format

FORMAT = Format("f32", block_size=1, block_bytes=4, writable=True)
