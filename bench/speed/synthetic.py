"""Random-weight models with a real model's layer shapes, for measuring without a download."""

import re
import zlib
from functools import partial
from math import prod
from pathlib import Path

import gguf
import numpy as np

import gguf_io
from bench.speed.shapes import SHAPES, Shape
from dequant import FORMATS
from gguf_io.conversion.converter import TensorRule
from gguf_io.conversion.json_config import JsonConfig
from gguf_io.conversion.registry import CONVERTERS
from graphs.tuning.blocks import random_blocks
from sycl_backend import Error, round_up

PREFIX = "synthetic:"
_DISTINCT_ROWS = 256  # repeated through a tensor; speed does not depend on the values
_MIXES = {"q4_k_m": "q4_k", "q5_k_m": "q5_k"}
_FOR_RAGGED_ROWS = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
_FILE_TYPES = {"f32": "ALL_F32", "q3_k": "MOSTLY_Q3_K_S", "mxfp4": "MOSTLY_MXFP4_MOE"}
# What a gpt-oss checkpoint holds, beside what every checkpoint must.
_GPT_OSS_EXTRAS = (*(f"self_attn.{side}_proj.bias" for side in "qkvo"), "mlp.router.bias")
_GPT_OSS_EXTRAS += ("mlp.experts.gate_up_proj_blocks", "mlp.experts.down_proj_blocks")
TYPES = [*(name for name in FORMATS if name not in _MIXES.values()), *_MIXES]
USAGE = f"{PREFIX}NAME[:TYPE][:LAYERS], with a NAME of {', '.join(SHAPES)} and a TYPE of {', '.join(TYPES)}"


def _parse(name: str) -> tuple[Shape, str, int]:
    model, *rest = name.lower().removeprefix(PREFIX).split(":")
    counts, types = [part for part in rest if part.isdecimal()], [part for part in rest if not part.isdecimal()]
    if model not in SHAPES or len(counts) > 1 or len(types) > 1 or not set(types) <= set(TYPES):
        raise Error(f"{name!r} is not {USAGE}")
    shape = SHAPES[model]
    if not 1 <= (layers := int(counts[0][:9]) if counts else shape.period) <= shape.layers:
        raise Error(f"{model} has 1 to {shape.layers} layers, not {counts[0]}")
    return shape, types[0] if types else "q4_0", layers


def _tensor_type(mix: str, rule: TensorRule, layers: int, output: str) -> str:
    """For Q4_0 and the K-quant mixes, the type that llama-quantize would give the tensor."""
    if rule.type or len(rule.shape) == 1:
        return rule.type or "f32"
    chosen, varied = _MIXES.get(mix, mix), re.match(r"blk\.(\d+)\.(attn_v|attn_qkv|ffn_down)", rule.name)
    layer = int(varied[1]) if varied else 0
    favoured = layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    if (rule.name == output and chosen[0] in "qi" and chosen != "q8_0") or (mix in _MIXES and varied and favoured):
        chosen = "q6_k"
    return _FOR_RAGGED_ROWS.get(chosen, "iq4_nl") if rule.shape[-1] % FORMATS[chosen].block_size else chosen


def _random_tensor(rule: TensorRule, kind: str) -> np.ndarray:
    rng, (*rows, columns) = np.random.default_rng(zlib.crc32(rule.name.encode())), rule.shape
    if rule.name.endswith(".bias"):
        return np.zeros(rule.shape, np.float32)
    if not rows and "shexp" not in rule.name:
        return np.full(columns, -0.1 if rule.name.endswith("ssm_a") else 1, np.float32)
    spread = 1.0 if rule.name.startswith("token_embd") else columns**-0.5
    return random_blocks(rng, kind, _DISTINCT_ROWS, columns, spread)[rng.permutation(prod(rows)) % _DISTINCT_ROWS]


def build(name: str, folder: Path, with_head: bool = False) -> Path:
    """Write the model. Its vocabulary shrinks with its layers, so that the output layer keeps its share of the work."""
    shape, mix, layers = _parse(name)
    path = folder / f"{name.lower().replace(':', '-')}.gguf"
    config = shape.config(layers, round_up(shape.vocabulary * layers // shape.layers, 32))
    converter = CONVERTERS[f"{shape.family}ForCausalLM"](JsonConfig(path, config))
    if shape.family == "GptOss":
        converter.source_names = {
            f"model.layers.{index}.{extra}" for index in range(layers) for extra in _GPT_OSS_EXTRAS
        }
    if with_head:
        converter.source_names = {f"model.layers.{layers}.{part}.weight" for part in ("eh_proj", "enorm")}
    rules, tensors = list(converter.tensors()), []
    output = "output.weight" if rules[-1].name == "output.weight" else "token_embd.weight"
    for rule in rules:
        kind = _tensor_type(mix, rule, layers, output)
        tensors.append(gguf_io.LazyTensor(rule.name, kind, rule.shape, partial(_random_tensor, rule, kind)))
    metadata = {
        "general.architecture": converter.architecture,
        "general.name": name.lower(),
        "general.file_type": int(gguf.LlamaFileType[_FILE_TYPES.get(mix, f"MOSTLY_{mix.upper()}")]),
        "tokenizer.ggml.model": "none",
    }
    gguf_io.write(path, metadata | converter.metadata(), tensors)
    return path
