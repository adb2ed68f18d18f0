"""Converting Hugging Face checkpoints to GGUF: one driver, and one module for each family of models."""

from gguf_io.conversion.driver import OUTTYPES, convert, convert_repository

__all__ = ["OUTTYPES", "convert", "convert_repository"]
