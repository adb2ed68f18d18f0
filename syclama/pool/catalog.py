"""Finds the models in a folder, and tells from a file's header what a model is for."""

from pathlib import Path
from typing import Literal, NamedTuple

from gguf_io import GGUFFile, selection
from gguf_io.auxiliary import is_projector
from gguf_io.parts import model_stem
from sycl_backend import Error
from syclama.notices import note

# As in llama.cpp, a file whose name starts like this drafts for the model in its folder.
_DRAFT_PREFIXES = ("mtp-", "dflash-")
_CLASSIFIER_TENSORS = ("cls.weight", "cls.output.weight")

Kind = Literal["completion", "embedding", "rerank"]


class ModelFiles(NamedTuple):
    """The files of one model. `model` is the first part, if it has several."""

    model: Path
    projector: Path | None = None
    draft: Path | None = None


class ModelInfo(NamedTuple):
    """What clients may know of a model before it is loaded."""

    kind: Kind = "completion"
    sees_images: bool = False
    n_ctx: int | None = None  # Fitting may still shorten it.
    file_name: str = ""


def models_in(folder: Path) -> dict[str, ModelFiles]:
    """Return a folder's models by name. As in llama.cpp, each file is one, and so is each folder in it."""
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise Error(f"{folder}: cannot list its models: {error.strerror}") from None
    files = [entry.name for entry in entries if entry.is_file()]
    models = {model_stem(name): ModelFiles(folder / name) for name in _first_parts_of_models(files)}
    for entry in entries:
        try:
            found = _model_in(entry) if entry.is_dir() else None
        except OSError as error:
            note(f"{entry} is left out: {error.strerror}")
            continue
        if found and models.setdefault(entry.name, found) is not found:
            note(f"{entry} is left out, since the file {models[entry.name].model.name} has its name")
    return dict(sorted(models.items()))


def _first_parts_of_models(files: list[str]) -> list[str]:
    names = selection.first_parts(files)
    return [name for name in names if not is_projector(name) and not name.lower().startswith(_DRAFT_PREFIXES)]


def _model_in(folder: Path) -> ModelFiles | None:
    files = sorted(entry.name for entry in folder.iterdir() if entry.is_file())
    candidates = _first_parts_of_models(files)
    if not candidates:
        return None
    model = selection.select(candidates if len(candidates) == 1 else files, "") or candidates[0]
    if len(candidates) > 1:
        note(f"{folder} has several models, and {model} is served; give each a folder of its own")
    projector = selection.select_projector(files, model)
    drafts = [name for name in selection.first_parts(files) if name.lower().startswith(_DRAFT_PREFIXES)]
    return ModelFiles(folder / model, folder / projector if projector else None, folder / drafts[0] if drafts else None)


def describe(file: GGUFFile) -> ModelInfo:
    """Describe a model from its header alone, with its training length as the context."""
    architecture = file.require("general.architecture", str)
    pools = file.get(f"{architecture}.pooling_type", int, 0) > 0
    is_causal = file.get(f"{architecture}.attention.causal", bool, True)
    kind: Kind = "completion"
    if any(name in file.tensors for name in _CLASSIFIER_TENSORS):
        kind = "rerank"
    elif pools or not is_causal:
        kind = "embedding"
    n_ctx_train = file.get(f"{architecture}.context_length", int, 0)
    return ModelInfo(kind, n_ctx=n_ctx_train or None, file_name=file.path.name)
