"""The models on disk: those that we fetched, and those in Hugging Face's and llama.cpp's caches, which we only read."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gguf_io import choice, hub
from gguf_io.errors import FileError
from gguf_io.parts import model_stem, part_names
from gguf_io.side_files import is_never_a_model, is_surely_the_model
from gguf_io.transfer import partial_files
from host_os import cache_folder

# As in llama.cpp and Ollama, this selector means the model that no selector means.
LATEST = "latest"
# A repository's file names are kept, so that which model a name means does not depend on what else is cached.
LISTING = ".listing"
_OURS = "syclama"


class Place(NamedTuple):
    """A folder with some of a repository's files."""

    owner: str
    repo: str
    folder: Path
    is_flat: bool = False  # as llama.cpp kept them at first: all in one folder, with the repository in each name

    def path(self, name: str) -> Path:
        return self.folder / (f"{self.repo}/{name}".replace("/", "_") if self.is_flat else name)

    def files(self) -> set[str]:
        """A file gets its name only when it is complete, so that no lock is needed to trust it."""
        if self.is_flat:
            start = f"{self.repo.replace('/', '_')}_"
            return {path.name.removeprefix(start) for path in self.folder.glob(f"{start}*.gguf")}
        return {path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*.gguf") if path.is_file()}

    def listed(self) -> set[str] | None:
        """All of the repository's files, if we have kept their names."""
        listing = self.folder / LISTING
        return set(listing.read_text(encoding="utf-8", errors="replace").splitlines()) if listing.exists() else None

    def whole(self, model: str) -> Path | None:
        return self.path(model) if all(os.path.isfile(self.path(name)) for name in part_names(model)) else None


class Stored(NamedTuple):
    name: str  # as -m takes it
    owner: str
    parts: list[Path]

    @property
    def nbytes(self) -> int:
        return sum(path.stat().st_size for path in self.parts)


def split_name(name: str) -> tuple[str, str]:
    """The repository, and the selector after the colon: a quantization, a file, or an empty string."""
    repo, colon, selector = name.partition(":")
    if not hub.is_repository_name(repo) or (colon and not hub.is_file_name(selector)):
        raise FileError(
            f"{name!r} is not the name of a Hugging Face repository, which looks like OWNER/MODEL or OWNER/MODEL:QUANT"
        )
    return repo, selector


def our_place(repo: str) -> Place:
    return Place(_OURS, repo, cache_folder() / "models" / repo)


def _llama_cpps_folder() -> Path:
    return Path(os.environ.get("LLAMA_CACHE") or cache_folder().with_name("llama.cpp"))


def _snapshots(repo: str) -> Iterator[Place]:
    """llama.cpp now keeps its files as Hugging Face does. The main branch comes first, and then the newest."""
    for owner, root in {"Hugging Face": hub.cache(), "llama.cpp": _llama_cpps_folder()}.items():
        for folder in sorted(root.glob(hub.folder_name(repo))):
            main = "".join(path.read_text(errors="replace") for path in folder.glob("refs/main")).strip()
            for each in sorted(
                folder.glob("snapshots/*"), key=lambda path: (path.name != main, -path.lstat().st_mtime)
            ):
                yield Place(owner, folder.name.removeprefix("models--").replace("--", "/", 1), each)


def other_places(repo: str) -> list[Place]:
    return [*_snapshots(repo), Place("llama.cpp", repo, _llama_cpps_folder(), is_flat=True)]


def _models_in(place: Place) -> Iterator[Stored]:
    files = place.files()
    listed = place.listed()
    for model in choice.first_parts(files):
        # Whatever we fetched is shown, so that it can be removed.
        if choice.missing_parts(model, files) or (place.owner != _OURS and is_never_a_model(model)):
            continue
        if listed is None and not is_surely_the_model(model, place.repo):
            selector = model_stem(model)
        else:
            selector = choice.selector_of(model, files | (listed or set()))
        yield Stored(f"{place.repo}:{selector}", place.owner, [place.path(name) for name in part_names(model)])


def stored_models() -> list[Stored]:
    ours = [our_place(f"{each.parent.name}/{each.name}") for each in sorted(our_place("").folder.glob("*/*/"))]
    flat = _llama_cpps_folder()
    # A longer name goes first, since a shorter one may be its start.
    named = sorted({"/".join(path.name.split("=")[1:3]) for path in flat.glob("manifest=*=*=*.json")}, reverse=True)
    places = [*ours, *_snapshots("*"), *(Place("llama.cpp", repo, flat, is_flat=True) for repo in named)]
    found: dict[Path, Stored] = {}
    for model in (model for place in places for model in _models_in(place)):
        found.setdefault(model.parts[0].resolve(), model)
    files = {path.name for path in flat.glob("*.gguf")}
    for name in choice.first_parts(files):
        if not choice.missing_parts(name, files) and not is_never_a_model(name):
            parts = [flat / part for part in part_names(name)]
            found.setdefault(parts[0].resolve(), Stored(name, "llama.cpp", parts))
    return sorted(found.values(), key=lambda model: model.name.lower())


def remove(name: str) -> int:
    """Delete our copy of a model, or of all of a repository's, with unfinished downloads. Returns the bytes freed."""
    repo, selector = split_name(name)
    place = our_place(repo)
    stored = {place.path(file): file for file in place.files()} | partial_files(place.folder)
    doomed = list(stored)
    if selector:
        known = set(stored.values()) | (place.listed() or set())
        model = choice.choose(known, "" if selector.lower() == LATEST else selector)
        parts = part_names(model) if model else []
        doomed = [path for path, file in stored.items() if file in parts]
    if not place.folder.is_dir() or (selector and not doomed):
        for other in other_places(repo):
            if choice.choose(other.files(), selector):
                raise FileError(f"{name} is in {other.owner}'s cache, {other.folder}, and syclama deletes only its own")
        raise FileError(f"{name} is not among the models that syclama fetched; `syclama list` shows them")
    if place.folder.is_symlink() or place.folder.parent.is_symlink():
        raise FileError(f"{place.folder} lies behind a link, and syclama deletes only its own")
    nbytes = sum(path.stat().st_size for path in doomed)
    for path in doomed:
        path.unlink()
    if len(doomed) == len(stored):
        shutil.rmtree(place.folder)
    return nbytes
