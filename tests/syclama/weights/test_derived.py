"""Tensors that are computed during loading, as for BERT, latent attention and LoRA, can come from any weight type."""

import numpy as np
import pytest

import gguf_io
from dequant import FORMATS
from graphs.tuning import blocks
from syclama.weights.derived import dequantize


@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if format.quantized])
def test_the_host_reads_every_quantized_type(tmp_path, name):
    data = blocks.random_blocks(np.random.default_rng(0), name, 6, 512)
    path = tmp_path / "tensor.gguf"
    gguf_io.write(path, {"general.architecture": "llama"}, [gguf_io.LazyTensor("x", name, (2, 3, 512), lambda: data)])
    found = dequantize(gguf_io.read(path).tensors["x"])
    np.testing.assert_array_equal(found, blocks.dequantize(data, name).reshape(2, 3, 512))
