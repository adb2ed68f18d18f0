"""From what a user calls a model to a GGUF file on disk, through the cache."""

import logging
import os
import uuid
from collections.abc import Collection
from pathlib import Path

from gguf_io import choice, hub, quantizations
from gguf_io.conversion import OUTTYPES, convert_repository
from gguf_io.errors import FileError, UnsupportedFileError
from gguf_io.parts import part_names
from gguf_io.progress import Progress
from gguf_io.reader import read
from gguf_io.side_files import is_surely_the_model
from gguf_io.store import LATEST, LISTING, Place, other_places, our_place, split_name

CONVERTED_TYPE = "q8_0"


def resolve(name_or_path: str | os.PathLike[str], progress: Progress | None = None) -> Path:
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
        return fetch(name, progress)
    raise FileError(f"{name}: no such file")


def fetch(name: str, progress: Progress | None = None) -> Path:
    """A repository's model: from a cache, or else its GGUF files downloaded, or else its safetensors converted.

    `OWNER/MODEL:QUANT` and `OWNER/MODEL:FILE` get that model or an error. `OWNER/MODEL` gets the nearest to Q4_K_M.
    """
    repo, selector = split_name(name)
    if selector.lower() == LATEST:
        selector = ""
    ours = our_place(repo)
    try:
        return _cached(ours, selector) or _download(ours, selector, progress)
    except OSError as error:
        raise FileError(f"{ours.folder}: cannot use the cache: {error.strerror}; XDG_CACHE_HOME moves it") from error


def _kept_by_others(repo: str, model: str) -> Path | None:
    return next(filter(None, (place.whole(model) for place in other_places(repo))), None)


def _cached(ours: Place, selector: str) -> Path | None:
    """The model, if it is on disk and the hub's listing would not change the choice."""
    files = ours.listed()
    if files is None:
        # The folder was filled by hand, or there is none.
        files = _candidates(ours, selector)
        if selector:
            files = _named_exactly(files, selector)
    if model := _converted_name(ours, files, selector) or choice.choose(files, selector):
        return ours.whole(model) or _kept_by_others(ours.repo, model)
    selector = selector or quantizations.DEFAULT
    # A name in the flat layout may be that of a longer repository's file.
    for place in (place for place in other_places(ours.repo) if not place.is_flat):
        model = choice.choose(_named_exactly(_candidates(place, selector), selector), selector)
        if model and (path := place.whole(model)):
            return path
    return None


def _named_exactly(files: Collection[str], selector: str) -> set[str]:
    wanted = part_names(selector)[0].removesuffix(".gguf")
    if choice.names_a_file(selector):
        return {name for name in files if part_names(name)[0] == f"{wanted}.gguf"}
    return {name for name in files if choice.names_exactly(wanted, part_names(name)[0])}


def _candidates(place: Place, selector: str) -> set[str]:
    """A cache holds only some of a repository's files, so a side file there may have no model to be compared with."""
    files = place.files()
    if (listed := place.listed()) is not None:
        models = set(choice.whole_models(listed))
    else:
        models = {model for model in choice.first_parts(files) if is_surely_the_model(model, place.repo)}
    if quantizations.label_of(selector) != selector:
        models.update(choice.files_named(files, selector))
    return {name for name in files if part_names(name)[0] in models}


def _stand_in(ours: Place, selector: str) -> Path | None:
    """The best model on disk, for when the hub cannot say what the repository has."""
    for place in [ours, *other_places(ours.repo)]:
        wanted = selector.replace("/", "_") if place.is_flat else selector
        model = choice.choose(_candidates(place, wanted), wanted)
        if model and (path := place.whole(model)):
            return path
    return None


def _download(ours: Place, selector: str, progress: Progress | None) -> Path:
    repo = ours.repo
    try:
        files = hub.list_files(repo)
    except FileError as error:
        if path := _stand_in(ours, selector):
            logging.getLogger("syclama").warning("note: %s; using %s", error, path)
            return path
        raise
    if converted := _converted_name(ours, files, selector):
        _keep_listing(ours.folder, files)
        if not ours.path(converted).exists():
            convert_repository(repo, files, ours.path(converted), selector.lower() or CONVERTED_TYPE, progress)
        return ours.path(converted)
    model = choice.choose(files, selector)
    if model is None:
        raise FileError(f"{repo}: {_why_not(files, selector)}")
    if missing := choice.missing_parts(model, files):
        raise FileError(f"{repo}: the repository lacks {missing[0]}, a part of its {selector} model")
    _keep_listing(ours.folder, files)
    return _kept_by_others(repo, model) or _download_parts(ours, model, progress)


def _converted_name(ours: Place, files: Collection[str], selector: str) -> str | None:
    """What the conversion is called, if the repository has a checkpoint and no GGUF model, and we write the type."""
    outtype = selector.lower() or CONVERTED_TYPE
    if outtype not in OUTTYPES or "config.json" not in files:
        return None
    models = choice.whole_models(files)
    # The GGUF files beside a checkpoint may be only its drafter or an adapter.
    if hub.has_weights(files) and "adapter_config.json" not in files:
        models = [model for model in models if is_surely_the_model(model, ours.repo)]
    return None if models else f"{ours.folder.name}-{outtype}.gguf"


def _why_not(files: Collection[str], selector: str) -> str:
    if choice.names_a_file(selector):
        if alike := choice.files_named(files, selector):
            return f"{selector} may mean several files; name one of: {', '.join(alike)}"
        return (
            f"the repository has no file {selector}; it has: {', '.join(choice.first_parts(files)) or 'no GGUF file'}"
        )
    if models := choice.whole_models(files):
        offered = sorted({choice.selector_of(model, files) for model in models})
        return f"the repository has no {selector} model; it has: {', '.join(offered)}"
    if "config.json" in files:
        return f"the repository has no {selector} model; its safetensors convert to: {', '.join(OUTTYPES).upper()}"
    return "the repository has neither a whole GGUF model nor safetensors to convert"


def _keep_listing(folder: Path, files: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"{LISTING}.{uuid.uuid4().hex}"
    try:
        draft.write_text("\n".join(files), encoding="utf-8", errors="replace")
        draft.replace(folder / LISTING)
    finally:
        draft.unlink(missing_ok=True)


def _download_parts(ours: Place, model: str, progress: Progress | None) -> Path:
    names = part_names(model)
    hub.download_parts(ours.repo, names, ours.folder, progress)
    try:
        read(ours.path(model))
    except UnsupportedFileError as error:
        # Another download would bring the same bytes, and another program may be able to run them.
        raise FileError(f"{error}; the file is kept, and `syclama rm` deletes it") from error
    except FileError:
        # The cache is never checked for updates, so a damaged file would hide the publisher's repair.
        for name in names:
            ours.path(name).unlink(missing_ok=True)
        raise
    return ours.path(model)
