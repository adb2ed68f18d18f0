"""Lists the models on disk and deletes ours, for `syclama list` and `syclama rm`.

The list covers our cache, Hugging Face's and llama.cpp's. A model's name is `OWNER/MODEL:SELECTOR`, where the selector
is a quantization or a file's name.
"""

import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gguf_io import caches, hub, selection
from gguf_io.auxiliary import is_main_model, is_never_a_model, is_projector
from gguf_io.caches import RepoFolder
from gguf_io.errors import FileError
from gguf_io.parts import model_stem, part_names
from gguf_io.transfer import partial_files

_logger = logging.getLogger("syclama")


class StoredModel(NamedTuple):
    """A model that has all its parts on disk."""

    name: str
    """This is the name that `-m` takes."""
    owner: str
    """This is the program whose cache holds the model."""
    parts: list[Path]

    @property
    def nbytes(self) -> int:
        return sum(path.stat().st_size for path in self.parts)


def stored_models() -> list[StoredModel]:
    """Return the models in all caches, sorted by name. A file that is linked from several places appears once."""
    folders = [*_our_folders(), *_snapshot_folders(), *_flat_folders()]
    models = [model for folder in folders for model in _models_in(folder)]
    models += _unattributed_flat_models()
    by_file: dict[Path, StoredModel] = {}
    for model in models:
        by_file.setdefault(model.parts[0].resolve(), model)
    return sorted(by_file.values(), key=lambda model: model.name.lower())


def remove(name: str) -> int:
    """Delete our copy of a model, or of all of a repository's, with unfinished downloads. Return the bytes freed.

    A model's projector goes with it, unless another model that is on disk needs it.
    """
    repo, selector = hub.split_name(name)
    ours = caches.our_folder(repo)
    # This maps each path on disk to the name of its file in the repository.
    on_disk = {ours.path(file): file for file in ours.gguf_files()} | partial_files(ours.folder)
    to_delete = list(on_disk)
    if selector:
        known_files = set(on_disk.values()) | (ours.saved_listing() or set())
        model = selection.select(known_files, "" if selector.lower() == selection.LATEST else selector)
        parts = part_names(model) if model else []
        if model and not is_projector(model) and set(parts) & set(on_disk.values()):
            parts += _projector_of_only(ours, model, known_files)
        to_delete = [path for path, file in on_disk.items() if file in parts]

    if not ours.folder.is_dir() or (selector and not to_delete):
        raise _not_ours_error(name, repo, selector)
    if ours.folder.is_symlink() or ours.folder.parent.is_symlink():
        raise FileError(f"{ours.folder} lies behind a link, and syclama deletes only its own")

    nbytes = sum(path.stat().st_size for path in to_delete)
    for path in to_delete:
        path.unlink()
    if len(to_delete) == len(on_disk):
        shutil.rmtree(ours.folder)
    return nbytes


def _projector_of_only(ours: RepoFolder, model: str, known_files: set[str]) -> list[str]:
    """Return the files of a model's projector, unless another model on disk has the same one."""
    projector = selection.select_projector(known_files, model)
    stored = {name for folder in (ours, *caches.other_folders(ours.repo)) for name in folder.gguf_files()}
    others = [name for name in selection.complete_models(stored) if name != model]
    if projector is None or any(selection.select_projector(known_files, name) == projector for name in others):
        return []
    return part_names(projector)


def _not_ours_error(name: str, repo: str, selector: str) -> FileError:
    for other in caches.other_folders(repo):
        if selection.select(other.gguf_files(), selector):
            return FileError(f"{name} is in {other.owner}'s cache, {other.folder}, and syclama deletes only its own")
    return FileError(f"{name} is not among the models that syclama fetched; `syclama list` shows them")


def _our_folders() -> list[RepoFolder]:
    paths = sorted(caches.our_cache().glob("*/*/"))
    return [caches.our_folder(f"{path.parent.name}/{path.name}") for path in paths]


def _snapshot_folders() -> Iterator[RepoFolder]:
    """Yield the snapshots of every model in the caches of Hugging Face's layout, the most current first."""
    from huggingface_hub import scan_cache_dir

    for owner, cache in caches.hub_layout_caches().items():
        if not os.path.isdir(cache):
            continue
        try:
            scan = scan_cache_dir(cache)
        except (OSError, ValueError) as error:
            _logger.warning("note: %s's cache cannot be read, and is left out: %s", owner, error)
            continue
        repos = sorted((repo for repo in scan.repos if repo.repo_type == "model"), key=lambda repo: repo.repo_id)
        for repo in repos:
            for revision in sorted(repo.revisions, key=lambda each: ("main" not in each.refs, -each.last_modified)):
                yield RepoFolder(owner, repo.repo_id, revision.snapshot_path)
        for warning in scan.warnings:
            # The scan also warns of whatever is not a repository, such as the files of llama.cpp's older layout.
            if hub.folder_name("") in str(warning):
                _logger.warning(
                    "note: a repository in %s's cache is not listed, but may still load: %s", owner, warning
                )


def _flat_folders() -> list[RepoFolder]:
    """Return the repositories in llama.cpp's older layout, where all files share one folder. Manifests name them."""
    # A manifest is called manifest=OWNER=MODEL=TAG.json.
    manifests = caches.llama_cpp_cache().glob("manifest=*=*=*.json")
    repos = {"/".join(path.name.split("=")[1:3]) for path in manifests}
    # A longer name goes first, since a shorter one may be its prefix.
    return [caches.flat_folder(repo) for repo in sorted(repos, reverse=True)]


def _unattributed_flat_models() -> Iterator[StoredModel]:
    """Yield every model in llama.cpp's older layout under its file's name, in case no manifest names it."""
    cache = caches.llama_cpp_cache()
    files = {path.name for path in cache.glob("*.gguf")}
    for name in selection.first_parts(files):
        if not selection.missing_parts(name, files) and not is_never_a_model(name):
            yield StoredModel(name, caches.LLAMA_CPP, [cache / part for part in part_names(name)])


def _models_in(folder: RepoFolder) -> Iterator[StoredModel]:
    files = folder.gguf_files()
    listing = folder.saved_listing()
    for model in selection.first_parts(files):
        if selection.missing_parts(model, files):
            continue
        # Whatever we fetched is shown, even a projector, so that it can be removed.
        if folder.owner != caches.SYCLAMA and is_never_a_model(model):
            continue
        # Without the repository's list of files, a quantization would not select an auxiliary file such as a draft.
        if listing is None and not is_main_model(model, folder.repo):
            selector = model_stem(model)
        else:
            selector = selection.shortest_selector(model, files | (listing or set()))
        yield StoredModel(f"{folder.repo}:{selector}", folder.owner, [folder.path(name) for name in part_names(model)])
