"""Writing GGUF models that have random weights and a real model's layer shapes, to measure without a download.

The list of tensors and the metadata come from the converter of the real model's architecture.
"""

import re
import zlib
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, cast

import gguf
import numpy as np

import gguf_io
from bench.speed.shapes import SHAPES, Shape
from dequant import FORMATS
from gguf_io.conversion.converter import TensorRule
from gguf_io.conversion.json_config import JsonConfig
from gguf_io.conversion.registry import CONVERTERS
from gguf_io.layout import NEWER_FILE_TYPES
from graphs.tuning.blocks import random_blocks
from sycl_backend import Error, round_up

PREFIX = "synthetic:"
# Speed does not depend on the values, so a tensor repeats this many random rows.
_N_DISTINCT_ROWS = 256
# In a file that is written, each head of an n-gram table has about this many rows, and not 20 million.
_N_WRITTEN_NGRAMS = 1 << 14
# These are llama-quantize's mixes, each with the type that most of its tensors have.
_MIXES = {"q4_k_m": "q4_k", "q5_k_m": "q5_k"}
# llama-quantize uses these types when a row is not a whole number of blocks. For other types it uses iq4_nl.
_FALLBACK_TYPES = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
# These types have a name in `gguf.LlamaFileType` that is not simply MOSTLY_TYPE.
_FILE_TYPES = {"f32": "ALL_F32", "q3_k": "MOSTLY_Q3_K_S", "mxfp4": "MOSTLY_MXFP4_MOE"}
# The converter writes these optional tensors only if a checkpoint has them, and gpt-oss's has them in every layer.
_GPT_OSS_TENSORS = (
    "self_attn.q_proj.bias",
    "self_attn.k_proj.bias",
    "self_attn.v_proj.bias",
    "self_attn.o_proj.bias",
    "mlp.router.bias",
    "mlp.experts.gate_up_proj_blocks",
    "mlp.experts.down_proj_blocks",
)
TYPES = [*(name for name in FORMATS if name not in _MIXES.values()), *_MIXES]
USAGE = f"{PREFIX}NAME[:TYPE][:LAYERS], with a NAME of {', '.join(SHAPES)} and a TYPE of {', '.join(TYPES)}"


def _parse(name: str, whole: bool) -> tuple[Shape, str, int]:
    """Return the shape, the quantization and the number of layers that a name asks for.

    A name without a number stands for all layers if `whole`, and otherwise for the fewest that have every kind.
    """
    model, *parts = name.lower().removeprefix(PREFIX).split(":")
    counts = [part for part in parts if part.isdecimal()]
    types = [part for part in parts if not part.isdecimal()]
    if model not in SHAPES or len(counts) > 1 or len(types) > 1 or not set(types) <= set(TYPES):
        raise Error(f"{name!r} is not {USAGE}")
    shape = SHAPES[model]
    # Nine digits are enough to be out of range, and `int` refuses very long numbers.
    n_layers = shape.n_layers if whole else shape.period
    if counts:
        n_layers = int(counts[0][:9])
    if not 1 <= n_layers <= shape.n_layers:
        raise Error(f"{model} has 1 to {shape.n_layers} layers, not {counts[0]}")
    return shape, types[0] if types else "q4_0", n_layers


def _gets_more_bits(tensor_name: str, n_layers: int) -> bool:
    """Return whether llama-quantize's "_M" mixes use Q6_K for this tensor of a layer."""
    match = re.match(r"blk\.(\d+)\.(attn_v|attn_qkv|ffn_down)", tensor_name)
    if not match:
        return False
    layer = int(match[1])
    return layer < n_layers // 8 or layer >= 7 * n_layers // 8 or (layer - n_layers // 8) % 3 == 2


def _tensor_type(quantization: str, rule: TensorRule, n_layers: int, output_name: str) -> str:
    """Return a tensor's type. For Q4_0 and the K-quant mixes, this is the type that llama-quantize would choose."""
    if rule.type:
        return rule.type
    if len(rule.shape) == 1:
        return "f32"
    chosen = _MIXES.get(quantization, quantization)
    if rule.name == output_name and chosen.startswith(("q", "i")) and chosen != "q8_0":
        chosen = "q6_k"
    if quantization in _MIXES and _gets_more_bits(rule.name, n_layers):
        chosen = "q6_k"
    if rule.shape[-1] % FORMATS[chosen].block_size:
        return _FALLBACK_TYPES.get(chosen, "iq4_nl")
    return chosen


def _random_tensor(rule: TensorRule, type_name: str) -> np.ndarray:
    """Return a tensor's data, scaled so that the activations stay near 1."""
    *row_shape, n_columns = rule.shape
    if rule.name.endswith(".bias"):
        return np.zeros(rule.shape, np.float32)
    # The shared expert's gate is the only vector that is multiplied like a matrix. The others are norms and decays.
    if not row_shape and "shexp" not in rule.name:
        return np.full(n_columns, -0.1 if rule.name.endswith("ssm_a") else 1, np.float32)
    rng = np.random.default_rng(zlib.crc32(rule.name.encode()))
    spread = 1.0 if rule.name.startswith("token_embd") else n_columns**-0.5
    distinct_rows = random_blocks(rng, type_name, _N_DISTINCT_ROWS, n_columns, spread)
    return distinct_rows[rng.permutation(prod(row_shape)) % _N_DISTINCT_ROWS]


def _contents(name: str, path: Path, with_head: bool, whole: bool) -> tuple[dict[str, Any], list[gguf_io.LazyTensor]]:
    """Return a model's metadata and tensors."""
    shape, quantization, n_layers = _parse(name, whole)
    vocab_size = round_up(shape.vocab_size * n_layers // shape.n_layers, 32)
    config = JsonConfig(path, shape.config(n_layers, vocab_size))
    if not whole:
        config = config.with_overrides({"ngram_vocab_size_base": _N_WRITTEN_NGRAMS})
    if any(number > n_layers for number in config.get("ple_layer_ids", list, [])):
        config = config.with_overrides({"ple_layer_ids": []})
    converter = CONVERTERS[f"{shape.family}ForCausalLM"](config)
    if shape.family == "GptOss":
        converter.source_names = {
            f"model.layers.{layer}.{tensor}" for layer in range(n_layers) for tensor in _GPT_OSS_TENSORS
        }
    if with_head:
        converter.source_names = {f"model.layers.{n_layers}.{part}.weight" for part in ("eh_proj", "enorm")}

    rules = list(converter.tensors())
    output_name = "output.weight" if rules[-1].name == "output.weight" else "token_embd.weight"
    tensors = []
    for rule in rules:
        type_name = _tensor_type(quantization, rule, n_layers, output_name)
        tensors.append(gguf_io.LazyTensor(rule.name, type_name, rule.shape, partial(_random_tensor, rule, type_name)))
    file_type = _FILE_TYPES.get(quantization, f"MOSTLY_{quantization.upper()}")
    metadata = {
        "general.architecture": converter.architecture,
        "general.name": name.lower(),
        "general.file_type": NEWER_FILE_TYPES.get(file_type) or int(gguf.LlamaFileType[file_type]),
        "tokenizer.ggml.model": "none",
    }
    return metadata | converter.metadata(), tensors


def build(name: str, folder: Path, with_head: bool = False) -> Path:
    """Write the model `synthetic:NAME[:TYPE][:LAYERS]` into `folder`, and return its path.

    The vocabulary shrinks with the layers, so that the output layer keeps its share of the work. `with_head` adds a
    multi-token prediction block for speculative decoding.
    """
    path = folder / f"{name.lower().replace(':', '-')}.gguf"
    gguf_io.write(path, *_contents(name, path, with_head, whole=False))
    return path


class _UnwrittenTensor(gguf_io.LazyTensor):
    """Stands in for a file's tensor. Declaring a model reads only a few small ones."""

    def read(self) -> np.ndarray:
        return np.concatenate(list(self.parts()))


def describe(name: str) -> gguf_io.GGUFFile:
    """Return such a model, by default with all its layers, for planning alone. Nothing is written."""
    path = Path(name)
    metadata, tensors = _contents(name, path, with_head=False, whole=True)
    unwritten = {tensor.name: cast(gguf_io.TensorInfo, _UnwrittenTensor(*tensor)) for tensor in tensors}
    return gguf_io.GGUFFile(path, metadata, unwritten)
