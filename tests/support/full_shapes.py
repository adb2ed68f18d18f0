"""Files with all the layers and tensors of a real model, whose data is a hole that takes no room on disk.

They serve for planning and for dry runs. Where no file is needed, `bench.speed.synthetic.describe` is quicker.
"""

from pathlib import Path

from bench.speed import synthetic
from gguf_io import layout, writer

# These are too large for some Arc cards, and are published in these types.
LARGE_MODELS = ("qwen3-30b-a3b:q4_k_m", "qwen3.6-27b:q4_k_m", "qwen3.5-35b-a3b:q4_k_m", "gpt-oss-20b:mxfp4")


def write_sparse(name: str, path: Path, metadata: dict[str, object] | None = None) -> Path:
    """Write the model `NAME[:TYPE][:LAYERS]`, by default with all its layers. Its weights read as zeros."""
    own_metadata, tensors = synthetic._contents(name, path, with_head=False, whole=True)
    alignment = layout.DEFAULT_ALIGNMENT
    writer._write_header(path, own_metadata | (metadata or {}), tensors, alignment)
    sizes = [path.stat().st_size, *(tensor.nbytes for tensor in tensors)]
    with path.open("r+b") as file:
        file.truncate(sum(layout.padded(size, alignment) for size in sizes))
    return path
