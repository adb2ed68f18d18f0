"""`gguf` cannot quantize IQ4_NL, so llama.cpp's own library judges it. The operation suite covers the other formats."""

import ctypes

import numpy as np

from bench.ops.case import run
from dequant import F32, FORMATS, Strided, convert
from graphs.tuning import blocks
from sycl_backend import CommandGraph, open_device


def test_quantizing_equals_what_llama_cpp_puts_in_its_cache(ggml):
    rng = np.random.default_rng(0)
    iq4_nl = FORMATS["iq4_nl"]
    values = (rng.standard_normal((500, 128)) * 10.0 ** rng.integers(-3, 3, (500, 1))).astype(np.float32)
    values[0] = 0
    expected = np.empty((len(values), iq4_nl.row_bytes(128)), np.uint8)
    ggml.quantize_row_iq4_nl_ref(
        ctypes.c_void_p(values.ctypes.data), ctypes.c_void_p(expected.ctypes.data), ctypes.c_int64(values.size)
    )

    device = open_device()
    graph = CommandGraph(device.facts)
    out = device.buffer(expected.nbytes)
    source = Strided.dense(device.upload(values), F32, 1, 128)
    target = Strided.dense(out, iq4_nl, 1, 128)
    convert(graph, source, target, (len(values), 1, 128))
    run(device, graph)
    found = device.read(out, expected.shape, np.uint8)
    assert np.array_equal(blocks.dequantize(found, "iq4_nl"), blocks.dequantize(expected, "iq4_nl"))
