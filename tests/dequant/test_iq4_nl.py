"""`gguf` cannot quantize IQ4_NL, so llama.cpp's own library judges it. The operation suite covers the other formats."""

import ctypes

import numpy as np

from bench.ops.case import run
from dequant import F32, FORMATS, Strided, convert
from graphs.tuning import blocks
from sycl_backend import CommandGraph, open_device


def test_quantizing_equals_what_llama_cpp_puts_in_its_cache(llama_cpp):
    ggml = ctypes.CDLL(str(llama_cpp("llama-quantize").resolve().parents[1] / "lib" / "libggml-base.so"))
    rng, iq4_nl = np.random.default_rng(0), FORMATS["iq4_nl"]
    values = (rng.standard_normal((500, 128)) * 10.0 ** rng.integers(-3, 3, (500, 1))).astype(np.float32)
    values[0] = 0
    expected = np.empty((len(values), iq4_nl.row_bytes(128)), np.uint8)
    ggml.quantize_row_iq4_nl_ref(
        *(ctypes.c_void_p(x.ctypes.data) for x in (values, expected)), ctypes.c_int64(values.size)
    )

    device = open_device()
    graph, out = CommandGraph(device.facts), device.buffer(expected.nbytes)
    layouts = Strided.dense(device.upload(values), F32, 1, 128), Strided.dense(out, iq4_nl, 1, 128)
    convert(graph, *layouts, (len(values), 1, 128))
    run(device, graph)
    found = device.read(out, expected.shape, np.uint8)
    assert np.array_equal(blocks.dequantize(found, "iq4_nl"), blocks.dequantize(expected, "iq4_nl"))
