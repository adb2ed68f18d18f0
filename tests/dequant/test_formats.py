"""Every format's description is complete, and agrees with ggml. These tests run no kernel."""

import ctypes
import struct
from dataclasses import replace

import numpy as np
import pytest

from dequant import FORMATS
from gguf_io.layout import TENSOR_TYPE_IDS, TENSOR_TYPES
from graphs.tuning import blocks

QUANTIZED = [name for name, format in FORMATS.items() if format.quantized]


def random_rows(name):
    return blocks.random_blocks(np.random.default_rng(0), name, 64, 512)


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_has_its_modules_name_and_the_file_readers_sizes(name):
    format = FORMATS[name]
    assert name in TENSOR_TYPE_IDS, "gguf_io/layout.py does not know this type's number"
    assert (format.name, format.block_size, format.block_bytes) == TENSOR_TYPES[TENSOR_TYPE_IDS[name]]


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_format_is_within_what_the_kernels_can_read(name):
    format = FORMATS[name]
    assert format.block_size in (32, 64, 128, 256)
    assert format.values_per_scale in (16, 32)
    assert format.extra_bytes <= 2
    assert format.extra_at in (0, format.block_bytes - format.extra_bytes)
    # Kernels take a code as a signed byte.
    assert format.code_bits <= (8 if format.signed else 7)
    assert not (format.signed and format.zero_point)
    assert format.zero_point == int(format.zero_point)
    assert format.block_size == 32 or not format.writable


@pytest.mark.parametrize("name", QUANTIZED)
def test_random_blocks_have_values_near_one(name):
    values = blocks.dequantize(random_rows(name), name)
    assert np.isfinite(values).all()
    assert 0.5 < values.std() < 2


# conda-forge's llama.cpp is older than Q2_0.
@pytest.mark.parametrize("name", [name for name in QUANTIZED if name != "q2_0"])
def test_the_reference_equals_ggmls_own_dequantizing(ggml, name):
    data = random_rows(name)
    expected = np.empty((64, 512), np.float32)
    dequantize_row = getattr(ggml, f"dequantize_row_{name.replace('_k', '_K')}")
    dequantize_row(ctypes.c_void_p(data.ctypes.data), ctypes.c_void_p(expected.ctypes.data), ctypes.c_int64(64 * 512))
    np.testing.assert_array_equal(blocks.dequantize(data, name), expected)


def test_q2_0_has_four_levels_in_the_order_of_their_bits():
    data = random_rows("q2_0")[0]
    expected = []
    for block in data.reshape(-1, 18):
        (scale,) = struct.unpack("<e", block[:2].tobytes())
        bits = int.from_bytes(block[2:].tobytes(), "little")
        expected += [(-scale, 0, scale, 2 * scale)[bits >> 2 * index & 3] for index in range(64)]
    np.testing.assert_array_equal(blocks.dequantize(data, "q2_0"), expected)


def test_a_formats_own_reference_takes_the_place_of_the_gguf_package(monkeypatch):
    def twice_q8_0(by_block):
        scales = by_block[:, :2].copy().view(np.float16).astype(np.float32)
        return 2 * scales * by_block[:, 2:].view(np.int8)

    data = random_rows("q8_0").reshape(4, 16, -1)
    from_gguf = blocks.dequantize(data, "q8_0")
    monkeypatch.setitem(FORMATS, "q8_0", replace(FORMATS["q8_0"], reference=twice_q8_0))
    np.testing.assert_array_equal(blocks.dequantize(data, "q8_0"), 2 * from_gguf)
