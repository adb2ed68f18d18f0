"""The formats of weights and of the KV cache, each with its device code to dequantize, and some to quantize too."""

from dequant.convert import Strided, convert
from dequant.format import Format
from dequant.registry import CACHE_FORMATS, F16, F32, FORMATS, WRITABLE_FORMATS, cache_format

__all__ = ["CACHE_FORMATS", "F16", "F32", "FORMATS", "WRITABLE_FORMATS", "Format", "Strided", "cache_format", "convert"]
