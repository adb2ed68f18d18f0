"""The steps that every family shares: check all that can be checked, then encode and write one tensor at a time."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gguf_io import hub, layout
from gguf_io.conversion import adapter
from gguf_io.conversion.checkpoint import StoredTensor, list_tensors
from gguf_io.conversion.converter import ModelConverter, TensorRule
from gguf_io.conversion.json_config import JsonConfig
from gguf_io.conversion.registry import CONVERTERS
from gguf_io.conversion.sampling import sampling_metadata
from gguf_io.conversion.vocabulary import vocabulary_metadata
from gguf_io.errors import FileError
from gguf_io.progress import Progress
from gguf_io.writer import LazyTensor, write

OUTTYPES = ("f32", "f16", "bf16", "q8_0", "q4_0")
_POOLINGS = {"mean": 1, "mean_tokens": 1, "cls": 2, "cls_token": 2, "lasttoken": 3}
_FLOAT_TYPES = ("F32", "F16", "BF16")
Matched = list[tuple[TensorRule, list[StoredTensor]]]

# Values widened to f32 at a time, so that a large embedding table is never held in f32 whole.
_SLAB_VALUES = 1 << 20


def convert(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    outtype: str,
    progress: Progress | None = None,
    base: str | None = None,
) -> None:
    """Convert a Hugging Face folder, or the repository of that name, to a GGUF file with matrices of `outtype`.

    An adapter needs the configuration of its `base` model, which is by default the one that it names.
    """
    outtype, output, name = outtype.lower(), Path(output), os.fspath(source)
    if outtype not in OUTTYPES:
        raise FileError(f"{output}: cannot write the type {outtype!r}; choose from {', '.join(OUTTYPES)}")
    if not os.path.isdir(output.parent):
        raise FileError(f"{output}: cannot write it: there is no folder {output.parent}")
    folder, files = _description(source)
    if adapter.CONFIG in files if files else (folder / adapter.CONFIG).exists():
        lora = adapter.Adapter(folder)
        if not (base := base or lora.config.get("base_model_name_or_path", str, "")):
            raise lora.config.fault("it names no base model; give one with --base")
        converter = _family(_description(base, "; give the adapter's model with --base")[0])
        hub.download_weights(name, files, progress)
        _write(folder, list(lora.match(converter)), lora.metadata(converter), output, outtype, progress)
    elif base:
        raise FileError(f"{name}: this is no adapter, so it takes no base model")
    else:
        _convert_model(name, folder, files, output, outtype, progress)


def _description(source: str | os.PathLike[str], remedy: str = "") -> tuple[Path, list[str]]:
    """The folder of a checkpoint's configuration, and its repository's files if it has one."""
    if os.path.isdir(name := os.fspath(source)):
        return Path(name), []
    if os.path.exists(name):
        raise FileError(f"{name}: this is a file; give the folder that holds config.json and the safetensors")
    if not hub.means_repository(source):
        raise FileError(f"{name}: no such folder{remedy}")
    return hub.download_description(name, files := hub.list_files(name)), files


def convert_repository(repo: str, files: list[str], output: Path, outtype: str, progress: Progress | None) -> None:
    _convert_model(repo, hub.download_description(repo, files), files, output, outtype, progress)


def _convert_model(
    name: str, folder: Path, files: list[str], output: Path, outtype: str, progress: Progress | None
) -> None:
    # A model that cannot be converted is refused before its weights are downloaded.
    converter, title = _family(folder), name.partition("/")[2] if files else folder.resolve().name
    metadata = {
        "general.architecture": converter.architecture,
        "general.name": title.encode(errors="replace").decode(),
        **sampling_metadata(folder),
        **_pooling(folder, converter),
        **converter.metadata(),
        **vocabulary_metadata(folder, converter.config, converter.n_vocab),
    }
    hub.download_weights(name, files, progress)
    matched = _match_tensors(folder, converter)
    _write(folder, matched, metadata | converter.metadata(), output, outtype, progress)  # now it knows of a head


def _pooling(folder: Path, converter: ModelConverter) -> dict[str, int]:
    """What `sentence-transformers` keeps beside an embedding model."""
    settings = JsonConfig.load(folder / "1_Pooling" / "config.json", optional=True)
    modes = [
        key.removeprefix("pooling_mode_")
        for key, on in settings.values.items()
        if key.startswith("pooling_mode_") and on
    ]
    if not (modes := [str(mode)] if (mode := settings.values.get("pooling_mode")) else modes):
        return {}
    if modes[1:] or modes[0] not in _POOLINGS or (folder / "2_Dense").exists():
        raise settings.fault("only models that pool by the mean, the first or the last token, and end there, convert")
    return {f"{converter.architecture}.pooling_type": _POOLINGS[modes[0]]}


def _family(folder: Path) -> ModelConverter:
    config = JsonConfig.load(folder / "config.json")
    architecture = ", ".join(map(str, config.get("architectures", list, []))) or "not given"
    if architecture not in CONVERTERS:
        raise config.fault(f"the architecture is {architecture}; those that convert are: {', '.join(CONVERTERS)}")
    quantization = config.section("quantization_config")
    if quantization.values and quantization.get("quant_method", str, "") != CONVERTERS[architecture].quantization:
        raise config.fault("the checkpoint is already quantized; convert the original one")
    return CONVERTERS[architecture](JsonConfig(config.path, config.values | config.section("text_config").values))


def _write(
    folder: Path, matched: Matched, metadata: dict[str, Any], output: Path, outtype: str, progress: Progress | None
) -> None:
    import gguf

    if os.path.exists(output):
        inputs = {stored.path for _, sources in matched for stored in sources} | set(folder.glob("*.json"))
        if any(path.exists() and output.samefile(path) for path in inputs):
            raise FileError(f"{output}: this file is part of the model to convert; choose another output")

    tensors = []
    for rule, sources in matched:
        kind = rule.type or _tensor_type(rule.shape, outtype)
        origin = f"{sources[0].path}: tensor {sources[0].name}" if sources else f"{folder}: {rule.name}"
        tensors.append(LazyTensor(rule.name, kind, rule.shape, partial(_encode, rule, sources, kind, origin)))
    file_type = gguf.LlamaFileType["ALL_F32" if outtype == "f32" else f"MOSTLY_{outtype.upper()}"]
    versions = {"general.file_type": int(file_type), "general.quantization_version": gguf.GGML_QUANT_VERSION}
    write(
        output, metadata | versions, _reporting(tensors, f"Converting to {outtype}", progress) if progress else tensors
    )


def _match_tensors(folder: Path, converter: ModelConverter) -> Matched:
    converter.source_names = tensors = {
        converter.renamed(name): tensor for name, tensor in list_tensors(folder).items()
    }
    unused, matched = dict(tensors), []
    for rule in converter.tensors():
        accepted = _FLOAT_TYPES if rule.type in (None, "f32") else ("U8",)
        for source, shape in rule.sources.items():
            if (stored := tensors.get(source)) is None:
                raise FileError(f"{folder}: tensor {source} is missing")
            if stored.shape != shape:
                raise FileError(f"{stored.path}: {stored.name} has shape {stored.shape}, and config.json says {shape}")
            if stored.type not in accepted:
                raise FileError(f"{stored.path}: tensor {stored.name} is {stored.type}, not {' or '.join(accepted)}")
            unused.pop(source, None)
        matched.append((rule, [tensors[source] for source in rule.sources]))
    for name, stored in unused.items():
        if not re.fullmatch(converter.ignored, name):
            raise FileError(f"{stored.path}: tensor {stored.name} has no place in the model that config.json describes")
    return matched


def _tensor_type(shape: tuple[int, ...], outtype: str) -> str:
    """As in llama.cpp, vectors stay f32, and a matrix whose rows are not whole blocks becomes f16."""
    if len(shape) == 1:
        return "f32"
    block_length = layout.TENSOR_TYPES[layout.TENSOR_TYPE_IDS[outtype]].block_length
    return "f16" if shape[-1] % block_length else outtype


def _encode(rule: TensorRule, sources: list[StoredTensor], tensor_type: str, origin: str) -> np.ndarray:
    import gguf

    values = rule.make(*(stored.load() for stored in sources))
    if values.dtype == np.uint8:
        return values
    rows = values.reshape(-1, rule.shape[-1])
    type_id = layout.TENSOR_TYPE_IDS[tensor_type]
    encoded = np.empty((len(rows), layout.TENSOR_TYPES[type_id].nbytes(rows.shape[1:])), np.uint8)
    slab_rows = max(1, _SLAB_VALUES // rows.shape[1])
    for first in range(0, len(rows), slab_rows):
        slab = rows[first : first + slab_rows].astype(np.float32, order="C")
        if not np.isfinite(slab).all():
            raise FileError(f"{origin} holds infinities or NaNs")
        # Blocks of tiny values overflow harmlessly inside the quantizer, so overflow is judged by the result.
        with np.errstate(all="ignore"):
            blocks = gguf.quants.quantize(slab, gguf.GGMLQuantizationType(type_id))
            if np.abs(slab).max() > np.finfo(np.float16).max and not _is_finite(blocks, type_id):
                raise FileError(f"{origin} has values too large for {tensor_type}; use bf16")
        encoded[first : first + slab_rows] = blocks.view(np.uint8)
    return encoded


def _is_finite(blocks: np.ndarray, type_id: int) -> bool:
    import gguf

    return bool(np.isfinite(gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType(type_id))).all())


def _reporting(tensors: list[LazyTensor], what: str, progress: Progress) -> list[LazyTensor]:
    total = sum(tensor.nbytes for tensor in tensors)
    done = 0

    def produce(tensor: LazyTensor) -> np.ndarray:
        nonlocal done
        data = tensor.produce()
        done += tensor.nbytes
        progress(what, done, total)
        return data

    progress(what, done, total)
    return [tensor._replace(produce=partial(produce, tensor)) for tensor in tensors]
