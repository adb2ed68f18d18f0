"""Turns what a user calls a model into the path of a GGUF file, downloading or converting it if no cache has it.

A name is a path, or `OWNER/MODEL[:SELECTOR]`, where the selector is a quantization or a file in that Hugging Face
repository. Below, `ours` is the repository's folder in our cache. The caches of Hugging Face and llama.cpp are read
too. A "listing" is the names of all of a repository's files, which we save when we download from it.
"""

import logging
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from gguf_io import hub, quantizations, selection
from gguf_io.auxiliary import is_main_model
from gguf_io.caches import RepoFolder, other_folders, our_folder
from gguf_io.conversion import OUTTYPES, convert_repository
from gguf_io.errors import FileError, UnsupportedFileError
from gguf_io.parts import part_names
from gguf_io.progress import Progress
from gguf_io.reader import GGUFFile, read
from gguf_io.remote import read_header

# A repository that has only safetensors is converted to this type, unless the selector names another.
_DEFAULT_OUTTYPE = "q8_0"


def resolve(name_or_path: str | os.PathLike[str], progress: Progress | None = None) -> Path:
    """Return an existing file as it is, or else fetch the model of the Hugging Face repository of that name."""
    return _existing_file(name_or_path) or fetch(os.fspath(name_or_path), progress)


def names_repository(name_or_path: str | os.PathLike[str]) -> bool:
    """Say whether `resolve` takes this for a repository."""
    return _existing_file(name_or_path) is None


def _existing_file(name_or_path: str | os.PathLike[str]) -> Path | None:
    """Return the file that a name stands for, or None if it stands for a repository."""
    name = os.fspath(name_or_path)
    if not name:
        raise FileError("the model's name is empty; give a GGUF file or a Hugging Face repository")
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        raise FileError(f"{name}: this is a folder, not a GGUF file; `syclama convert` makes one from safetensors")
    if os.path.exists(path):
        return path
    repo = name.partition(":")[0]
    if isinstance(name_or_path, str) and not name.lower().endswith(".gguf") and hub.means_repository(repo):
        return None
    raise FileError(f"{name}: no such file")


def fetch(name: str, progress: Progress | None = None) -> Path:
    """Return a repository's model from a cache, or else download its GGUF files, or else convert its safetensors.

    `OWNER/MODEL:QUANT` and `OWNER/MODEL:FILE` get that model or an error. `OWNER/MODEL` gets the nearest to Q4_K_M.
    """
    ours, selector = _folder_and_selector(name)
    with cache_errors(ours):
        return _find_cached(ours, selector) or _fetch_from_hub(ours, selector, progress)


def inspect(name_or_path: str | os.PathLike[str], is_repository: bool = False) -> GGUFFile:
    """Open the model that `resolve` or `fetch` would give, but only to plan it: it has no vocabulary, and may not load.

    Of a model that is not here, only the header is fetched.
    """
    path = None if is_repository else _existing_file(name_or_path)
    if path is None:
        ours, selector = _folder_and_selector(os.fspath(name_or_path))
        with cache_errors(ours):
            found = _find_cached(ours, selector) or _find_with_listing(ours, selector)
        if isinstance(found, str):
            return read_header(ours.repo, found)
        path = found
    return read(path, with_vocabulary=False)


def _find_with_listing(ours: RepoFolder, selector: str) -> Path | str:
    """Return the model's path if it is on disk, and otherwise its name in the repository."""
    try:
        files = hub.list_files(ours.repo)
    except FileError as error:
        return _instead_of_the_hub(ours, selector, error)
    if converted_name := _converted_name(ours, files, selector):
        if path := ours.find(converted_name):
            return path
        raise FileError(f"{ours.repo}: the repository has no GGUF file to read; `syclama pull` converts it to one")
    model = _select_whole(ours.repo, files, selector)
    return ours.find(model) or _find_in_other_caches(ours.repo, model) or model


def _folder_and_selector(name: str) -> tuple[RepoFolder, str]:
    repo, selector = hub.split_name(name)
    return our_folder(repo), "" if selector.lower() == selection.LATEST else selector


@contextmanager
def cache_errors(ours: RepoFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"{ours.folder}: cannot use the cache: {error.strerror}; XDG_CACHE_HOME moves it") from error


def _find_cached(ours: RepoFolder, selector: str) -> Path | None:
    """Return the model if it is on disk, and if asking the hub for its listing would not change the choice."""
    files = ours.saved_listing()
    if files is None:
        # The folder was filled by hand, or does not exist.
        files = _selectable_files(ours, selector)
        if selector:
            files = _exact_matches(files, selector)
    model = _converted_name(ours, files, selector) or selection.select(files, selector)
    if model:
        return ours.find(model) or _find_in_other_caches(ours.repo, model)

    # Another program's cache has no listing, and the hub may have a better match. So only an exact one counts.
    selector = selector or quantizations.DEFAULT
    for folder in other_folders(ours.repo):
        # In llama.cpp's flat layout, a file that seems to be this repository's may belong to one with a longer name.
        if folder.is_flat:
            continue
        model = selection.select(_exact_matches(_selectable_files(folder, selector), selector), selector)
        if model and (path := folder.find(model)):
            return path
    return None


def _find_in_other_caches(repo: str, model: str) -> Path | None:
    for folder in other_folders(repo):
        if path := folder.find(model):
            return path
    return None


def _find_offline(ours: RepoFolder, selector: str) -> Path | None:
    """Return the best model on disk, for when the hub cannot say what the repository has."""
    for folder in [ours, *other_folders(ours.repo)]:
        local_selector = selector.replace("/", "_") if folder.is_flat else selector
        model = selection.select(_selectable_files(folder, local_selector), local_selector)
        if model and (path := folder.find(model)):
            return path
    return None


def _exact_matches(files: Collection[str], selector: str) -> set[str]:
    """Return all parts of the models whose name, or whole quantization label, is the selector."""
    stem = part_names(selector)[0].removesuffix(".gguf")
    if selection.is_file_selector(selector):
        return {name for name in files if part_names(name)[0] == f"{stem}.gguf"}
    return {name for name in files if selection.matches_exactly(stem, part_names(name)[0])}


def _selectable_files(folder: RepoFolder, selector: str) -> set[str]:
    """Return a folder's files without the auxiliary ones, such as draft models, unless the selector names them.

    A cache holds only some of a repository's files, so an auxiliary file there may have no model to be compared with.
    """
    files = folder.gguf_files()
    listing = folder.saved_listing()
    if listing is None:
        models = {model for model in selection.first_parts(files) if is_main_model(model, folder.repo)}
    else:
        models = set(selection.complete_models(listing))
    if not selection.is_quantization_selector(selector):
        models.update(selection.files_named(files, selector))
    return {name for name in files if part_names(name)[0] in models}


def _fetch_from_hub(ours: RepoFolder, selector: str, progress: Progress | None) -> Path:
    repo = ours.repo
    try:
        files = hub.list_files(repo)
    except FileError as error:
        return _instead_of_the_hub(ours, selector, error)

    if converted_name := _converted_name(ours, files, selector):
        ours.save_listing(files)
        path = ours.path(converted_name)
        if not path.exists():
            convert_repository(repo, files, path, selector.lower() or _DEFAULT_OUTTYPE, progress)
        return path

    model = _select_whole(repo, files, selector)
    ours.save_listing(files)
    return _find_in_other_caches(repo, model) or download_and_check(ours, model, progress)


def _instead_of_the_hub(ours: RepoFolder, selector: str, error: FileError) -> Path:
    """Return the best model on disk and say so, or else raise the hub's error."""
    path = _find_offline(ours, selector)
    if path is None:
        raise error
    logging.getLogger("syclama").warning("note: %s; using %s", error, path)
    return path


def _select_whole(repo: str, files: Collection[str], selector: str) -> str:
    """Return the model that `selector` means, or raise an error if the repository lacks it or a part of it."""
    model = selection.select(files, selector)
    if model is None:
        raise FileError(f"{repo}: {_explain_no_match(files, selector)}")
    if missing := selection.missing_parts(model, files):
        raise FileError(f"{repo}: the repository lacks {missing[0]}, a part of its {selector} model")
    return model


def _converted_name(ours: RepoFolder, files: Collection[str], selector: str) -> str | None:
    """Return the name of the file to convert to, if the repository has only a checkpoint and we can write the type."""
    outtype = selector.lower() or _DEFAULT_OUTTYPE
    if outtype not in OUTTYPES or "config.json" not in files:
        return None
    models = selection.complete_models(files)
    # The GGUF files beside a checkpoint may be only its draft model or an adapter.
    if hub.has_weights(files) and "adapter_config.json" not in files:
        models = [model for model in models if is_main_model(model, ours.repo)]
    return None if models else f"{ours.folder.name}-{outtype}.gguf"


def _explain_no_match(files: Collection[str], selector: str) -> str:
    if selection.is_file_selector(selector):
        if ambiguous := selection.files_named(files, selector):
            return f"{selector} may mean several files; name one of: {', '.join(ambiguous)}"
        available = ", ".join(selection.first_parts(files)) or "no GGUF file"
        return f"the repository has no file {selector}; it has: {available}"
    if models := selection.complete_models(files):
        selectors = sorted({selection.shortest_selector(model, files) for model in models})
        return f"the repository has no {selector} model; it has: {', '.join(selectors)}"
    if "config.json" in files:
        return f"the repository has no {selector} model; its safetensors convert to: {', '.join(OUTTYPES).upper()}"
    return "the repository has neither a whole GGUF model nor safetensors to convert"


def download_and_check(ours: RepoFolder, model: str, progress: Progress | None) -> Path:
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
