"""Values in GGUF's block formats."""

from graphs.tuning.blocks import dequantize, quantize, random_blocks, storable

__all__ = ["dequantize", "quantize", "random_blocks", "storable"]
