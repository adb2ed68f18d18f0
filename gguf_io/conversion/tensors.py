"""Checks a converter's rules against the checkpoint's tensors, and quantizes what the rules build.

A rule says how to build one GGUF tensor from tensors of the Hugging Face checkpoint, which are its "sources".
"""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gguf_io import layout
from gguf_io.conversion.checkpoint import FP8_DTYPE, SourceTensor
from gguf_io.conversion.converter import ModelConverter, TensorRule
from gguf_io.conversion.projector import ProjectorConverter
from gguf_io.errors import FileError
from gguf_io.writer import LazyTensor

_FLOAT_DTYPES = ("F32", "F16", "BF16")
# This many values are widened to F32 at a time, so that a large embedding table is never held in F32 whole.
_CHUNK_VALUES = 1 << 20
_FP8_NAN = 0x7F  # With either sign, these bits are E4M3's only value that is not finite.


class MatchedRule(NamedTuple):
    """The rule for one GGUF tensor, with the checkpoint's tensors whose values `rule.build` takes."""

    rule: TensorRule
    sources: list[SourceTensor]


def match_rules(
    folder: Path, listed: dict[str, SourceTensor], converter: ModelConverter | ProjectorConverter
) -> list[MatchedRule]:
    """Find the sources of every rule, and check that none of the `listed` tensors is left over. No values are read."""
    tensors = {converter.normalize_name(name): tensor for name, tensor in listed.items()}
    converter.source_names = tensors.keys()
    if isinstance(converter, ModelConverter):
        converter.source_shapes = {name: tensor.shape for name, tensor in tensors.items()}
        converter.source_tensors = tensors

    matched = []
    used: set[str] = set()
    for rule in converter.tensors():
        for name in rule.sources:
            if name not in tensors:
                raise FileError(f"{folder}: tensor {name} is missing")
            _check_source(tensors[name], rule.sources[name], rule)
        used.update(rule.sources)
        matched.append(MatchedRule(rule, [tensors[name] for name in rule.sources]))

    for name, tensor in tensors.items():
        if name not in used and not re.fullmatch(converter.ignored_sources, name):
            raise FileError(f"{tensor.path}: tensor {tensor.name} has no place in the model that config.json describes")
    return matched


def lazy_tensor(matched: MatchedRule, outtype: str, folder: Path) -> LazyTensor:
    """Return a tensor that is loaded, built and quantized only when the writer gets to it."""
    rule, sources = matched
    tensor_type = rule.type or _default_type(rule.shape, outtype)
    if rule.is_stack:
        # FP8 stays as it is, unless the user's type is smaller. Any larger one would only waste the disk.
        if tensor_type != "q4_0" and all(source.dtype == FP8_DTYPE for source in sources):
            tensor_type = "f8_e4m3"
        return LazyTensor(rule.name, tensor_type, rule.shape, partial(_stack_rows, sources, tensor_type))
    label = f"{sources[0].path}: tensor {sources[0].name}" if sources else f"{folder}: {rule.name}"
    return LazyTensor(rule.name, tensor_type, rule.shape, partial(_build_and_quantize, matched, tensor_type, label))


def _check_source(source: SourceTensor, shape: tuple[int, ...], rule: TensorRule) -> None:
    if source.shape != shape:
        raise FileError(f"{source.path}: {source.name} has shape {source.shape}, and config.json says {shape}")
    # A rule with a fixed quantized type repacks bytes that the checkpoint has quantized already.
    dtypes: tuple[str, ...] = _FLOAT_DTYPES if rule.type in (None, "f32", "f16") else ("U8",)
    if rule.is_stack:
        dtypes += (FP8_DTYPE,)
    if source.dtype not in dtypes:
        raise FileError(f"{source.path}: tensor {source.name} is {source.dtype}, not {' or '.join(dtypes)}")


def _default_type(shape: tuple[int, ...], outtype: str) -> str:
    """As in llama.cpp, vectors stay F32, and a matrix whose rows are not whole blocks becomes F16."""
    if len(shape) == 1:
        return "f32"
    if shape[-1] % layout.TENSOR_TYPES[layout.TENSOR_TYPE_IDS[outtype]].block_length:
        return "f16"
    return outtype


def _build_and_quantize(matched: MatchedRule, tensor_type: str, label: str) -> np.ndarray:
    """Return the tensor's bytes. `label` names the tensor in error messages."""
    values = matched.rule.build(*(source.load() for source in matched.sources))
    if values.dtype == np.uint8:
        return values  # The checkpoint was quantized already.
    row_length = matched.rule.shape[-1]
    rows = values.reshape(-1, row_length)
    row_bytes = layout.TENSOR_TYPES[layout.TENSOR_TYPE_IDS[tensor_type]].nbytes((row_length,))
    quantized = np.empty((len(rows), row_bytes), np.uint8)
    rows_per_chunk = max(1, _CHUNK_VALUES // row_length)
    for start in range(0, len(rows), rows_per_chunk):
        chunk = slice(start, start + rows_per_chunk)
        quantized[chunk] = _quantize(rows[chunk].astype(np.float32, order="C"), tensor_type, label)
    return quantized


def _stack_rows(sources: list[SourceTensor], tensor_type: str) -> Iterator[np.ndarray]:
    """Yield the bytes of the sources' rows, a chunk at a time."""
    for source in sources:
        label = f"{source.path}: tensor {source.name}"
        for rows in source.read_rows(max(1, _CHUNK_VALUES // source.shape[-1])):
            if tensor_type != "f8_e4m3":
                yield _quantize(rows.astype(np.float32), tensor_type, label)
            elif (rows.view(np.uint8) & _FP8_NAN == _FP8_NAN).any():
                raise FileError(f"{label} holds infinities or NaNs")
            else:
                yield rows.view(np.uint8)


def _quantize(rows: np.ndarray, tensor_type: str, label: str) -> np.ndarray:
    """Quantize F32 rows with ggml's reference code, and return [rows, bytes per row]."""
    import gguf

    if not np.isfinite(rows).all():
        raise FileError(f"{label} holds infinities or NaNs")
    ggml_type = gguf.GGMLQuantizationType(layout.TENSOR_TYPE_IDS[tensor_type])
    # Blocks of tiny values overflow harmlessly inside the quantizer, so overflow is judged by the result.
    with np.errstate(all="ignore"):
        blocks = gguf.quants.quantize(rows, ggml_type)
        may_overflow = np.abs(rows).max() > np.finfo(np.float16).max
        if may_overflow and not np.isfinite(gguf.quants.dequantize(blocks, ggml_type)).all():
            raise FileError(f"{label} has values too large for {tensor_type}; use bf16")
    return blocks.view(np.uint8)
