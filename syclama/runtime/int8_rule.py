"""Decides where prefill may run in 8-bit integers, which is `--int8-prefill`.

`auto` allows it where it adds at most a tenth to the KL divergence that the file's own quantization costs. The
measurements behind the limit here are in docs/accuracy.md. This module judges only accuracy: whether int8 is faster is
for each operation in `graphs` to say.
"""

import math
from weakref import WeakKeyDictionary

from dequant import F16, FORMATS
from gguf_io import GGUFFile
from graphs.int8 import Int8Prefill
from graphs.matmul import Matrix
from syclama.layers.network import Network
from syclama.runtime.settings import ContextSettings

# A file may have this many `effective_bits`. That admits the 4-bit formats, up to Q4_1, and none of the 5-bit ones.
_MOST_BITS = 5.1
# Models are trained for these formats, which then store them exactly.
_LOSSLESS_FORMATS = ("q1_0", "q2_0", "tq1_0", "tq2_0")
# Fitting a model makes many plans of one file.
_bits_by_file = WeakKeyDictionary[GGUFFile, float]()


class Int8Rule:
    """What one model's dense matmuls and attention are allowed. Every device and rank comes to the same answer."""

    def __init__(self, network: Network, settings: ContextSettings) -> None:
        self.why_not = _why_not(network, settings)  # `--explain` prints this.
        if self.why_not:
            self.mode = Int8Prefill.OFF
        elif settings.int8_prefill == "on":
            self.mode = Int8Prefill.ALWAYS
        else:
            self.mode = Int8Prefill.IF_FASTER

    def for_matrix(self, matrix: Matrix) -> Int8Prefill:
        """Whoever quantized the file chose to keep some tensors in floating point, so `auto` leaves those alone."""
        is_quantized = all(format.quantized for format, _ in matrix.tensors)
        if self.mode == Int8Prefill.IF_FASTER and not is_quantized:
            return Int8Prefill.OFF
        return self.mode


def _why_not(network: Network, settings: ContextSettings) -> str | None:
    if settings.int8_prefill == "off":
        return "--int8-prefill is off"
    if settings.int8_prefill == "on":
        return None
    if not network.generates or network.pooling:
        return "auto keeps embeddings and scores independent of the batch's size"
    if effective_bits(network) > _MOST_BITS:
        return "it could add more than a tenth to the small error of this file's weights"
    return None


def effective_bits(network: Network) -> float:
    """Return the bits per weight at which a file of one format would have the error of this one's dense layers.

    Each further bit leaves a quarter of the squared error, so a mixed file is close to its coarsest common format.
    Experts do not count: they never run in int8, and some models were trained with them as they are stored.
    """
    file = network.weights.file
    if file not in _bits_by_file:
        _bits_by_file[file] = _bits_of_dense_layers(file)
    return _bits_by_file[file]


def _bits_of_dense_layers(file: GGUFFile) -> float:
    n_weights = 0
    squared_error = 0.0
    for name, tensor in file.tensors.items():
        if name.startswith("blk.") and len(tensor.shape) == 2 and tensor.type in FORMATS:
            size = math.prod(tensor.shape)
            n_weights += size
            bits = F16.bits if tensor.type in _LOSSLESS_FORMATS else FORMATS[tensor.type].bits
            squared_error += size * 4.0**-bits
    return math.log(n_weights / squared_error, 4) if n_weights else math.inf
