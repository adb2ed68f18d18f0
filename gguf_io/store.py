"""The models on disk: those that we fetched, and those in Hugging Face's and llama.cpp's caches, which we only read."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gguf_io import choice, hub
from gguf_io.errors import FileError
from gguf_io.parts import model_stem, part_names
from host_os import cache_folder

_QUANT_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
# A repository's file names are kept, so that which model a name means does not depend on what else is cached.
LISTING = ".listing"


class Place(NamedTuple):
    """A folder with some of a repository's files."""

    keeper: str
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
    keeper: str
    parts: list[Path]

    @property
    def nbytes(self) -> int:
        return sum(path.stat().st_size for path in self.parts)


def split_name(name: str) -> tuple[str, str]:
    repo, colon, quant = name.partition(":")
    if not hub.is_repository_name(repo) or (colon and not _QUANT_NAME.fullmatch(quant)):
        raise FileError(
            f"{name!r} is not the name of a Hugging Face repository, which looks like OWNER/MODEL or OWNER/MODEL:QUANT"
        )
    return repo, quant


def our_place(repo: str) -> Place:
    return Place("syclama", repo, cache_folder() / "models" / repo)


def _llama_cpps_folder() -> Path:
    return Path(os.environ.get("LLAMA_CACHE") or cache_folder().with_name("llama.cpp"))


def _snapshots(repo: str) -> Iterator[Place]:
    """llama.cpp now keeps its files as Hugging Face does. The main branch comes first, and then the newest."""
    for keeper, root in {"Hugging Face": hub.cache(), "llama.cpp": _llama_cpps_folder()}.items():
        for folder in sorted(root.glob(hub.folder_name(repo))):
            main = "".join(path.read_text(errors="replace") for path in folder.glob("refs/main")).strip()
            for each in sorted(
                folder.glob("snapshots/*"), key=lambda path: (path.name != main, -path.lstat().st_mtime)
            ):
                yield Place(keeper, folder.name.removeprefix("models--").replace("--", "/", 1), each)


def other_places(repo: str) -> list[Place]:
    return [*_snapshots(repo), Place("llama.cpp", repo, _llama_cpps_folder(), is_flat=True)]


def _models_in(place: Place) -> Iterator[Stored]:
    files = place.files()
    for model in (model for model in choice.list_models(files) if not choice.missing_parts(model, files)):
        quant = choice.quant_of(model)
        quant = quant if choice.choose_named(files, quant) == model else Path(model_stem(model)).name
        yield Stored(f"{place.repo}:{quant}", place.keeper, [place.path(name) for name in part_names(model)])


def stored_models() -> list[Stored]:
    ours = [our_place(f"{each.parent.name}/{each.name}") for each in sorted(our_place("").folder.glob("*/*/"))]
    flat = _llama_cpps_folder()
    # A longer name goes first, since a shorter one may be its start.
    named = sorted({"/".join(path.name.split("=")[1:3]) for path in flat.glob("manifest=*=*=*.json")}, reverse=True)
    places = [*ours, *_snapshots("*"), *(Place("llama.cpp", repo, flat, is_flat=True) for repo in named)]
    found: dict[Path, Stored] = {}
    for model in (model for place in places for model in _models_in(place)):
        found.setdefault(model.parts[0].resolve(), model)
    for name in choice.list_models(files := {path.name for path in flat.glob("*.gguf")}):
        if not choice.missing_parts(name, files):
            parts = [flat / part for part in part_names(name)]
            found.setdefault(parts[0].resolve(), Stored(name, "llama.cpp", parts))
    return sorted(found.values(), key=lambda model: model.name.lower())


def remove(name: str) -> int:
    """Delete our copy of a quantization, or of all of a repository's. Returns the bytes that the models had."""
    repo, quant = split_name(name)
    files = (place := our_place(repo)).files()
    meant = choice.choose_named(files | (place.listed() or set()), quant) if quant else None
    doomed = files & set(part_names(meant or "")) if quant else files
    if not place.folder.is_dir() or (quant and not doomed):
        theirs = (
            place
            for place in other_places(repo)
            if choice.choose_named(place.files(), quant) or (not quant and place.files())
        )
        if other := next(theirs, None):
            raise FileError(f"{name} is in {other.keeper}'s cache, {other.folder}, and syclama deletes only its own")
        raise FileError(f"{name} is not among the models that syclama fetched; `syclama list` shows them")
    if place.folder.is_symlink() or place.folder.parent.is_symlink():
        raise FileError(f"{place.folder} lies behind a link, and syclama deletes only its own")
    nbytes = sum(place.path(file).stat().st_size for file in doomed)
    for file in doomed:
        place.path(file).unlink()
    if doomed == files:
        shutil.rmtree(place.folder)
    return nbytes
