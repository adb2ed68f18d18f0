"""The fixture that the tests of the formats share."""

import ctypes

import pytest


@pytest.fixture
def ggml(llama_cpp):
    """Load llama.cpp's own library, whose functions quantize and dequantize rows."""
    installation = llama_cpp("llama-quantize").resolve().parents[1]
    return ctypes.CDLL(str(installation / "lib" / "libggml-base.so"))
