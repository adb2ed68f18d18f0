"""F8_E4M3 is newer than the `gguf` package and conda-forge's llama.cpp, so `ml_dtypes` judges it."""

import ml_dtypes
import numpy as np

import gguf_io
import syclama
from dequant import F32, FORMATS, Strided, convert
from sycl_backend import CommandGraph, ExecutableGraph, default_backend
from tests.support.models import edited_copy, random_tokens, worst_nmse

F8 = ml_dtypes.float8_e4m3fn


def test_every_byte_of_f8_has_its_value():
    device = default_backend().host(default_backend().host_facts())
    every_byte = np.arange(256, dtype=np.uint8)
    out = device.buffer(4 * 256)
    graph = CommandGraph(device.facts)
    source = Strided.dense(device.upload(every_byte), FORMATS["f8_e4m3"], 1, 256)
    convert(graph, source, Strided.dense(out, F32, 1, 256), (1, 1, 256))
    ExecutableGraph(device, graph).run()
    np.testing.assert_array_equal(device.read(out, 256, np.float32), every_byte.view(F8).astype(np.float32))


def test_an_f8_file_with_scales_equals_its_dequantized_copy(family, tmp_path):
    """The file is as llama.cpp's converter writes it, with a scale for each matrix and for each expert."""
    path = family("qwen3moe")[0]
    one = ("f32", (1,), np.float32([3]))
    in_f8 = {"blk.0.attn_k.k_scale": one, "blk.0.attn_v.v_scale": one, "blk.0.attn_q.input_scale": one}
    in_f32 = {}
    for name, tensor in gguf_io.read(path).tensors.items():
        if len(tensor.shape) == 1 or "gate_inp" in name:
            continue
        values = tensor.read().view(np.float32).reshape(tensor.shape)
        scales = np.float32(1)
        if name != "token_embd.weight":
            scales = np.abs(values).max(axis=(-2, -1), keepdims=True) / 448
            in_f8[name.replace(".weight", ".scale")] = ("f32", (scales.size,), scales.ravel())
        rounded = (values / scales).astype(F8)
        in_f8[name] = ("f8_e4m3", tensor.shape, rounded.view(np.uint8))
        in_f32[name] = ("f32", tensor.shape, rounded.astype(np.float32) * scales)

    def logits(name, tensors):
        model = syclama.load(edited_copy(path, tmp_path / name, tensors=tensors))
        return model.context(64, "f32", "f32").eval(random_tokens(40), all_logits=True)

    assert worst_nmse(logits("f8.gguf", in_f8), logits("f32.gguf", in_f32)) <= 1e-9
