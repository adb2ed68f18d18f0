"""Converts Hugging Face checkpoints to GGUF, as llama.cpp's `convert_hf_to_gguf.py` does.

`driver` runs a conversion. Each family of models has a module with subclasses of `converter.ModelConverter`, which
list its metadata and tensors, and `registry` says which class converts which checkpoint. An image encoder goes into
a projector file of its own, through a subclass of `projector.ProjectorConverter`.
"""

from gguf_io.conversion.driver import OUTTYPES, convert, convert_projector, convert_repository, projector_beside

__all__ = ["OUTTYPES", "convert", "convert_projector", "convert_repository", "projector_beside"]
