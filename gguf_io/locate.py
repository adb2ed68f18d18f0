"""From what a user calls a model to a GGUF file on disk, through the cache."""

import logging
import os
import uuid
from collections.abc import Collection, Sequence
from pathlib import Path

from gguf_io import choice, hub
from gguf_io.conversion import OUTTYPES, convert_repository
from gguf_io.errors import FileError
from gguf_io.parts import part_names
from gguf_io.progress import Progress
from gguf_io.reader import read
from gguf_io.store import LISTING, Place, other_places, our_place, split_name

PREFERRED_QUANTS = ("Q4_K_M", "Q8_0", "Q4_0")
CONVERTED_TYPE = "q8_0"


def resolve(
    name_or_path: str | os.PathLike[str], progress: Progress | None = None, prefer: Sequence[str] = PREFERRED_QUANTS
) -> Path:
    """An existing file as it is, or else the model of the Hugging Face repository of that name."""
    name = os.fspath(name_or_path)
    path = Path(os.path.expanduser(name))
    if not name:
        raise FileError("the model's name is empty; give a GGUF file or a Hugging Face repository")
    if os.path.isdir(path):
        raise FileError(f"{name}: this is a folder, not a GGUF file; `syclama convert` makes one from safetensors")
    if os.path.exists(path):
        return path
    repo = name.partition(":")[0]
    if isinstance(name_or_path, str) and not name.lower().endswith(".gguf") and hub.means_repository(repo):
        return fetch(name, progress, prefer)
    raise FileError(f"{name}: no such file")


def fetch(repo: str, progress: Progress | None = None, prefer: Sequence[str] = PREFERRED_QUANTS) -> Path:
    """A repository's model: from a cache, or else its GGUF files downloaded, or else its safetensors converted.

    `OWNER/MODEL:QUANT` gets that quantization or an error. With none named, the first in `prefer` that is there wins,
    and failing that the first model.
    """
    name, quant = split_name(repo)
    ours = our_place(name)
    try:
        return _cached(ours, quant, prefer) or _download(name, ours.folder, quant, prefer, progress)
    except OSError as error:
        raise FileError(f"{ours.folder}: cannot use the cache: {error.strerror}; XDG_CACHE_HOME moves it") from error


def _kept_by_others(repo: str, model: str) -> Path | None:
    return next(filter(None, (place.whole(model) for place in other_places(repo))), None)


def _exactly(files: Collection[str], quant: str) -> set[str]:
    return {name for name in files if choice.names_exactly(quant, name)}


def _cached(ours: Place, quant: str, prefer: Sequence[str]) -> Path | None:
    if (files := ours.listed()) is None:
        # Folders that were filled by hand, or before listings were kept.
        files = _exactly(ours.files(), quant) if quant else ours.files()
    if model := _choose(files, quant, prefer) or _converted_name(ours.folder, files, quant):
        return ours.whole(model) or _kept_by_others(ours.repo, model)
    # With no listing, only a file that it would surely choose. A flat name may be that of a longer repository's.
    for place in (place for place in other_places(ours.repo) if not place.is_flat and (quant or prefer)):
        model = choice.choose_named(_exactly(place.files(), quant or prefer[0]), quant or prefer[0])
        if model and (path := place.whole(model)):
            return path
    return None


def _download(repo: str, folder: Path, quant: str, prefer: Sequence[str], progress: Progress | None) -> Path:
    try:
        files = hub.list_files(repo)
    except FileError as error:
        for place in other_places(repo):
            if (model := _choose(place.files(), quant, prefer)) and (path := place.whole(model)):
                logging.getLogger("syclama").warning("note: %s; using %s", error, path)
                return path
        raise
    if model := _choose(files, quant, prefer):
        if missing := choice.missing_parts(model, files):
            raise FileError(f"{repo}: the repository lacks {missing[0]}, a part of its {quant} model")
        _keep_listing(folder, files)
        return _kept_by_others(repo, model) or _download_parts(repo, model, folder, progress)
    if converted := _converted_name(folder, files, quant):
        _keep_listing(folder, files)
        if not (folder / converted).exists():
            convert_repository(repo, files, folder / converted, quant.lower() or CONVERTED_TYPE, progress)
        return folder / converted
    raise FileError(f"{repo}: {_why_not(files, quant)}")


def _choose(files: Collection[str], quant: str, prefer: Sequence[str]) -> str | None:
    return choice.choose_named(files, quant) if quant else choice.choose_preferred(files, prefer)


def _converted_name(folder: Path, files: Collection[str], quant: str) -> str | None:
    """What the conversion is called, if the repository has only a checkpoint and the type can be written."""
    outtype = quant.lower() or CONVERTED_TYPE
    if outtype not in OUTTYPES or "config.json" not in files or choice.choose_preferred(files, ()):
        return None
    return f"{folder.name}-{outtype}.gguf"


def _why_not(files: Collection[str], quant: str) -> str:
    if choice.choose_preferred(files, ()):
        whole = [model for model in choice.list_models(files) if not choice.missing_parts(model, files)]
        offered = ", ".join(sorted(set(map(choice.quant_of, whole))))
        return f"the repository has no {quant} model; it has: {offered}"
    if "config.json" in files:
        return f"the repository has no {quant} model; its safetensors convert to: {', '.join(OUTTYPES).upper()}"
    return "the repository has neither a whole GGUF model nor safetensors to convert"


def _keep_listing(folder: Path, files: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"{LISTING}.{uuid.uuid4().hex}"
    try:
        draft.write_text("\n".join(files), encoding="utf-8", errors="replace")
        draft.replace(folder / LISTING)
    finally:
        draft.unlink(missing_ok=True)


def _download_parts(repo: str, model: str, folder: Path, progress: Progress | None) -> Path:
    paths = [hub.download(repo, name, progress, folder) for name in part_names(model)]
    try:
        read(paths[0])
    except FileError:
        for path in paths:
            path.unlink(missing_ok=True)
        raise
    return paths[0]
