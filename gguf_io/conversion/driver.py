"""Runs a conversion: checks all that can be checked first, and then quantizes and writes one tensor at a time."""

import logging
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gguf_io import hub
from gguf_io.conversion.adapter import ADAPTER_CONFIG, Adapter
from gguf_io.conversion.checkpoint import encoder_weight_files, list_encoder_tensors, list_tensors, weight_files
from gguf_io.conversion.converter import ModelConverter
from gguf_io.conversion.dflash import DFlash
from gguf_io.conversion.json_config import JsonConfig, valid_unicode
from gguf_io.conversion.pooling import pooling_metadata
from gguf_io.conversion.registry import CONVERTERS, PROJECTOR_CONVERTERS
from gguf_io.conversion.sampling import sampling_metadata
from gguf_io.conversion.tensors import MatchedRule, lazy_tensor, match_rules
from gguf_io.conversion.vocabulary import vocabulary_metadata
from gguf_io.errors import FileError, UnsupportedFileError
from gguf_io.progress import Progress
from gguf_io.writer import LazyTensor, write

OUTTYPES = ("f32", "f16", "bf16", "q8_0", "q4_0")


class _Checkpoint(NamedTuple):
    """A model or an adapter to convert, either in a local folder or in a Hugging Face repository."""

    name: str
    """This is the folder or the repository, as the user gave it."""
    folder: Path
    """This folder holds the configuration and the tokenizer. It has a repository's weights after `download_weights`."""
    repo_files: list[str]
    """These are the names of the repository's files. A local folder has none."""

    @property
    def is_adapter(self) -> bool:
        if self.repo_files:
            return ADAPTER_CONFIG in self.repo_files
        return (self.folder / ADAPTER_CONFIG).exists()

    @property
    def model_name(self) -> str:
        return self.name.partition("/")[2] if self.repo_files else self.folder.resolve().name

    def download_weights(self, progress: Progress | None) -> None:
        hub.download_weights(self.name, self.repo_files, progress)


def convert(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    outtype: str,
    progress: Progress | None = None,
    base: str | None = None,
    with_projector: bool = True,
) -> list[Path]:
    """Convert a Hugging Face folder, or the repository of that name, to a GGUF file with matrices of `outtype`.

    Return the files that were written: `output`, and for a model that takes images `projector_beside(output)`.
    A LoRA adapter needs the configuration of its `base` model, which is by default the one that it names.
    A DFlash drafter needs that of the model that it drafts for, and its tokenizer.
    """
    outtype = outtype.lower()
    output = Path(output)
    if outtype not in OUTTYPES:
        raise FileError(f"{output}: cannot write the type {outtype!r}; choose from {', '.join(OUTTYPES)}")
    if not os.path.isdir(output.parent):
        raise FileError(f"{output}: cannot write it: there is no folder {output.parent}")
    checkpoint = _find_checkpoint(source)
    if checkpoint.is_adapter:
        _convert_adapter(checkpoint, base, output, outtype, progress)
        return [output]
    _convert_model(checkpoint, output, outtype, progress, base)
    projector = projector_beside(output)
    try:
        if with_projector and _convert_projector(checkpoint, projector, outtype, progress):
            return [output, projector]
    except UnsupportedFileError as error:
        logging.getLogger("syclama").warning("note: %s; no projector is written, so the model takes text only", error)
    return [output]


def projector_beside(model: Path) -> Path:
    """Return the path of the projector that is converted with a model."""
    return model.with_name(f"mmproj-{model.name}")


def convert_repository(repo: str, files: list[str], output: Path, outtype: str, progress: Progress | None) -> None:
    """Convert the model in a repository whose `files` have been listed already."""
    checkpoint = _Checkpoint(repo, hub.download_configs(repo, files), files)
    _convert_model(checkpoint, output, outtype, progress)


def convert_projector(repo: str, files: list[str], output: Path, outtype: str, progress: Progress | None) -> bool:
    """Convert the image encoder in a repository whose `files` have been listed, and return whether there is one."""
    checkpoint = _Checkpoint(repo, hub.download_configs(repo, files), files)
    return _convert_projector(checkpoint, output, outtype, progress)


def _find_checkpoint(source: str | os.PathLike[str], advice: str = "") -> _Checkpoint:
    """Find a folder, or download all of a repository but its weights. `advice` ends the error if there is neither."""
    name = os.fspath(source)
    if os.path.isdir(name):
        return _Checkpoint(name, Path(name), [])
    if os.path.exists(name):
        raise FileError(f"{name}: this is a file; give the folder that holds config.json and the safetensors")
    if not hub.means_repository(source):
        raise FileError(f"{name}: no such folder{advice}")
    files = hub.list_files(name)
    return _Checkpoint(name, hub.download_configs(name, files), files)


def _architecture(config: JsonConfig) -> str:
    return ", ".join(map(str, config.get("architectures", list, []))) or "not given"


def _converter_for(folder: Path) -> ModelConverter:
    config = JsonConfig.load(folder / "config.json")
    architecture = _architecture(config)
    if architecture not in CONVERTERS:
        raise config.error(f"the architecture is {architecture}; those that convert are: {', '.join(CONVERTERS)}")
    converter_class = CONVERTERS[architecture]
    quantization = config.section("quantization_config")
    if quantization.values and quantization.get("quant_method", str, "") != converter_class.quant_method:
        raise config.error("the checkpoint is already quantized; convert the original one")
    # A multimodal model keeps the settings of its language model under text_config.
    return converter_class(config.with_overrides(config.section("text_config").values))


def _convert_model(
    checkpoint: _Checkpoint, output: Path, outtype: str, progress: Progress | None, base: str | None = None
) -> None:
    folder = checkpoint.folder
    # The metadata comes first, so that a model that cannot be converted is refused before its weights are downloaded.
    converter = _converter_for(folder)
    with_vocabulary = converter
    if isinstance(converter, DFlash):
        if not base:
            raise FileError(f"{checkpoint.name}: this is a DFlash drafter; convert it with --base and its model")
        with_vocabulary = converter.target = _converter_for(_find_checkpoint(base).folder)
    elif base:
        raise FileError(f"{checkpoint.name}: this is no adapter or DFlash drafter, so it takes no base model")
    metadata = {
        "general.architecture": converter.architecture,
        "general.name": valid_unicode(checkpoint.model_name),
        **sampling_metadata(folder),
        **pooling_metadata(folder, converter.architecture),
        **converter.metadata(),
        **vocabulary_metadata(with_vocabulary.config.path.parent, with_vocabulary.config, converter.n_vocab),
    }
    checkpoint.download_weights(progress)
    rules = match_rules(folder, list_tensors(weight_files(folder)), converter)
    # Only the weights show whether there is a multi-token prediction head, which changes some keys.
    metadata |= converter.metadata()
    _write_gguf(folder, rules, metadata, output, outtype, progress)


def _convert_projector(checkpoint: _Checkpoint, output: Path, outtype: str, progress: Progress | None) -> bool:
    """Return whether the checkpoint has an image encoder. Raise `UnsupportedFileError` if that does not convert."""
    folder = checkpoint.folder
    config = JsonConfig.load(folder / "config.json")
    if config.values.get("vision_config") is None:
        return False
    architecture = _architecture(config)
    if architecture not in PROJECTOR_CONVERTERS:
        raise UnsupportedFileError(f"{checkpoint.name}: the image encoder of {architecture} does not convert")
    # The model may have been converted long ago, and its other shards deleted since.
    paths = encoder_weight_files(folder)
    hub.download_weights(checkpoint.name, [name for name in checkpoint.repo_files if folder / name in paths], progress)
    try:
        converter = PROJECTOR_CONVERTERS[architecture](config, _converter_for(folder).hidden_size)
        rules = match_rules(folder, list_encoder_tensors(paths), converter)
        metadata = {
            "general.architecture": "clip",
            "general.type": "mmproj",
            "general.name": valid_unicode(checkpoint.model_name),
            **converter.metadata(),
        }
    except FileError as error:
        raise UnsupportedFileError(str(error)) from error
    # llama.cpp's converter writes no projector with fewer than 8 bits either.
    _write_gguf(folder, rules, metadata, output, "q8_0" if outtype == "q4_0" else outtype, progress)
    return True


def _convert_adapter(
    checkpoint: _Checkpoint, base: str | None, output: Path, outtype: str, progress: Progress | None
) -> None:
    adapter = Adapter(checkpoint.folder)
    base = base or adapter.config.get("base_model_name_or_path", str, "")
    if not base:
        raise adapter.config.error("it names no base model; give one with --base")
    base_checkpoint = _find_checkpoint(base, advice="; give the adapter's model with --base")
    converter = _converter_for(base_checkpoint.folder)
    checkpoint.download_weights(progress)
    rules = adapter.match_rules(converter)
    _write_gguf(checkpoint.folder, rules, adapter.metadata(converter), output, outtype, progress)


def _write_gguf(
    folder: Path,
    rules: list[MatchedRule],
    metadata: dict[str, Any],
    output: Path,
    outtype: str,
    progress: Progress | None,
) -> None:
    import gguf

    if os.path.exists(output):
        inputs = {source.path for matched in rules for source in matched.sources}
        for pattern in ("*.json", "*.model", "*.txt", "*.jinja"):
            inputs.update(folder.glob(pattern))
        if any(path.exists() and output.samefile(path) for path in inputs):
            raise FileError(f"{output}: this file is part of the model to convert; choose another output")

    tensors = [lazy_tensor(matched, outtype, folder) for matched in rules]
    if progress:
        tensors = _with_progress(tensors, f"Converting to {outtype}", progress)
    file_type = gguf.LlamaFileType["ALL_F32" if outtype == "f32" else f"MOSTLY_{outtype.upper()}"]
    type_keys = {"general.file_type": int(file_type), "general.quantization_version": gguf.GGML_QUANT_VERSION}
    write(output, metadata | type_keys, tensors)


def _with_progress(tensors: list[LazyTensor], description: str, progress: Progress) -> list[LazyTensor]:
    """Wrap the tensors so that each reports its bytes as they are produced."""
    total_bytes = sum(tensor.nbytes for tensor in tensors)
    bytes_done = 0

    def produce(tensor: LazyTensor) -> Iterator[np.ndarray]:
        nonlocal bytes_done
        for part in tensor.parts():
            bytes_done += part.nbytes
            progress(description, bytes_done, total_bytes)
            yield part

    progress(description, 0, total_bytes)
    return [tensor._replace(produce=partial(produce, tensor)) for tensor in tensors]
