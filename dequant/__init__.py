"""Block formats: one description each, with its device code to quantize and dequantize."""

from dequant.convert import Strided, convert
from dequant.format import Format
from dequant.registry import CACHE_FORMATS, F16, F32, FORMATS, WRITABLE_FORMATS, cache_format

__all__ = ["CACHE_FORMATS", "F16", "F32", "FORMATS", "WRITABLE_FORMATS", "Format", "Strided", "cache_format", "convert"]
