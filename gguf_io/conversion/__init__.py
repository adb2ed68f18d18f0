"""Converts Hugging Face checkpoints to GGUF, as llama.cpp's `convert_hf_to_gguf.py` does.

`driver` runs a conversion. Each family of models has a module with subclasses of `converter.ModelConverter`, which
list its metadata and tensors, and `registry` says which class converts which checkpoint.
"""

from gguf_io.conversion.driver import OUTTYPES, convert, convert_repository

__all__ = ["OUTTYPES", "convert", "convert_repository"]
