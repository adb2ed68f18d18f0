"""Random-weight models with a real model's layer shapes, for measuring without a download."""

import zlib
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

import gguf_io
from bench.blocks import random_blocks
from dequant import FORMATS
from sycl_backend import Error, round_up

PREFIX = "synthetic:"
_DISTINCT_ROWS = 256  # repeated through a tensor; speed does not depend on the values


class Shape(NamedTuple):
    layers: int
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int


SHAPES = {
    "smollm2-135m": Shape(30, 576, 1536, 9, 3, 64, 49152),
    "llama-3.2-1b": Shape(16, 2048, 8192, 32, 8, 64, 128256),
    "llama-3.2-3b": Shape(28, 3072, 8192, 24, 8, 128, 128256),
    "llama-3.1-8b": Shape(32, 4096, 14336, 32, 8, 128, 128256),
    "llama-3.1-70b": Shape(80, 8192, 28672, 64, 8, 128, 128256),
}
_MIXES = {"q4_k_m": "q4_k", "q5_k_m": "q5_k"}
TYPES = [*(name for name in FORMATS if name not in _MIXES.values()), *_MIXES]
USAGE = f"{PREFIX}NAME[:TYPE][:LAYERS], with a NAME of {', '.join(SHAPES)} and a TYPE of {', '.join(TYPES)}"


def _parse(name: str) -> tuple[Shape, str, int]:
    model, *rest = name.lower().removeprefix(PREFIX).split(":")
    counts, types = [part for part in rest if part.isdecimal()], [part for part in rest if not part.isdecimal()]
    if model not in SHAPES or len(counts) > 1 or len(types) > 1 or not set(types) <= set(TYPES):
        raise Error(f"{name!r} is not {USAGE}")
    shape = SHAPES[model]
    if not 1 <= (layers := int(counts[0][:9]) if counts else 2) <= shape.layers:
        raise Error(f"{model} has 1 to {shape.layers} layers, not {counts[0]}")
    return shape, types[0] if types else "q4_0", layers


def _tensor_type(mix: str, name: str, layer: int, layers: int, columns: int) -> str:
    """The type that llama-quantize would give the tensor."""
    chosen = _MIXES.get(mix, mix)
    favoured = layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    if (name == "output" and chosen[0] in "qi" and chosen != "q8_0") or (
        mix in _MIXES and favoured and name in ("attn_v", "ffn_down")
    ):
        chosen = "q6_k"
    return {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}[chosen] if columns % FORMATS[chosen].block else chosen


def _random_tensor(name: str, kind: str, rows: int, columns: int) -> np.ndarray:
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    spread = 1.0 if name.startswith("token_embd") else columns**-0.5
    return random_blocks(rng, kind, _DISTINCT_ROWS, columns, spread)[rng.integers(0, _DISTINCT_ROWS, rows)]


def build(name: str, folder: Path) -> Path:
    """Write the model. Its vocabulary shrinks with its layers, so that the output layer keeps its share of the work."""
    shape, mix, layers = _parse(name)
    width, q_width, kv_width = shape.width, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    vocabulary = round_up(shape.vocabulary * layers // shape.layers, 32)

    def matrix(label: str, rows: int, columns: int, layer: int | None = None) -> gguf_io.LazyTensor:
        kind = _tensor_type(mix, label, layer or 0, layers, columns)
        full = f"{label}.weight" if layer is None else f"blk.{layer}.{label}.weight"
        return gguf_io.LazyTensor(full, kind, (rows, columns), partial(_random_tensor, full, kind, rows, columns))

    def norm(label: str) -> gguf_io.LazyTensor:
        return gguf_io.LazyTensor(f"{label}.weight", "f32", (width,), partial(np.ones, width, np.float32))

    tensors = [matrix("token_embd", vocabulary, width), norm("output_norm"), matrix("output", vocabulary, width)]
    widening = {
        "attn_q": q_width,
        "attn_k": kv_width,
        "attn_v": kv_width,
        "ffn_gate": shape.ffn_width,
        "ffn_up": shape.ffn_width,
    }
    for layer in range(layers):
        tensors += [norm(f"blk.{layer}.attn_norm"), norm(f"blk.{layer}.ffn_norm")]
        tensors += [matrix(label, rows, width, layer) for label, rows in widening.items()]
        tensors += [matrix("attn_output", width, q_width, layer), matrix("ffn_down", width, shape.ffn_width, layer)]
    sizes = {
        "block_count": layers,
        "context_length": 131072,
        "embedding_length": width,
        "feed_forward_length": shape.ffn_width,
        "vocab_size": vocabulary,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.dimension_count": shape.head_dim,
        "rope.freq_base": 5e5,
    }
    file_type = gguf.LlamaFileType["ALL_F32" if mix == "f32" else f"MOSTLY_{mix.upper()}"]
    metadata = {
        "general.architecture": "llama",
        "general.name": name.lower(),
        "general.file_type": int(file_type),
        "tokenizer.ggml.model": "none",
    }
    path = folder / f"{name.lower().replace(':', '-')}.gguf"
    gguf_io.write(path, metadata | {f"llama.{key}": value for key, value in sizes.items()}, tensors)
    return path
