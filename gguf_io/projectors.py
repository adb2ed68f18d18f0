"""Finds the projector that goes with a repository's model, and downloads or converts it if no cache has it.

A projector is the GGUF file of a model's image encoder. As in locate.py, `ours` is the repository's folder in our
cache, and a "listing" is the names of all of its files. `kinds` are the projector types that the caller can run.
"""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from gguf_io import hub
from gguf_io.auxiliary import is_projector
from gguf_io.caches import RepoFolder, other_folders, our_folder
from gguf_io.conversion import convert_projector, projector_beside
from gguf_io.errors import FileError, UnsupportedFileError
from gguf_io.locate import cache_errors, download_and_check
from gguf_io.progress import Progress
from gguf_io.reader import GGUFFile, read
from gguf_io.remote import read_header
from gguf_io.selection import select_projector

# A checkpoint with neither of these has no image encoder, which saves asking the hub.
_PROCESSOR_FILES = {"preprocessor_config.json", "processor_config.json"}
_REFUSAL_SUFFIX = ".unsupported"


def projector_type(file: GGUFFile, kinds: Collection[str]) -> str:
    """Return the type of a projector's image encoder. Refuse any other file, and a type that is not among `kinds`."""
    architecture = file.require("general.architecture", str)
    # A file that also has an encoder for audio names a type for each.
    kind = file.get("clip.vision.projector_type", str, "") or file.get("clip.projector_type", str, "")
    if architecture != "clip":
        fault = f"this is a {architecture} model, and not a projector; those are named mmproj-*.gguf"
    elif not file.get("clip.has_vision_encoder", bool, False):
        fault = "this projector has no encoder for images"
    elif kind not in kinds:
        fault = f"the projector type {kind!r} is not supported; supported are {', '.join(kinds)}"
    else:
        return kind
    raise UnsupportedFileError(f"{file.path}: {fault}")


def fetch_projector(
    name: str, model: Path, kinds: Collection[str], progress: Progress | None = None, asks_hub: bool = False
) -> Path | None:
    """Return the projector of the `model` that `fetch(name)` gave, or None if the repository has none.

    A model from another program's cache comes with no listing, so only `asks_hub` finds a projector that is not here.
    """
    ours = our_folder(hub.split_name(name)[0])
    with cache_errors(ours):
        listing = ours.saved_listing()
        if listing is None and asks_hub:
            with suppress(FileError):  # The model is here, and most models have no projector.
                ours.save_listing(hub.list_files(ours.repo))
            listing = ours.saved_listing()
        choice = _Choice(ours, model, listing, kinds)
        if not choice.name:
            return None
        return choice.on_disk() or choice.bring(progress)


def inspect_projector(name: str, model: Path, kinds: Collection[str]) -> GGUFFile | None:
    """Open the projector of the `model` that `inspect(name)` gave. Of one that is not here, the header is fetched."""
    ours = our_folder(hub.split_name(name)[0])
    with cache_errors(ours):
        is_remote = not model.is_absolute() and model.is_relative_to(ours.repo)
        listing = set(hub.list_files(ours.repo)) if is_remote else ours.saved_listing()
        choice = _Choice(ours, model, listing, kinds)
        if not choice.name:
            return None
        if path := choice.on_disk():
            return read(path)
        return choice.header()


class _Choice:
    """The projector that suits one model. Its `name` in the repository is None if there is none."""

    def __init__(self, ours: RepoFolder, model: Path, listing: set[str] | None, kinds: Collection[str]) -> None:
        self._ours = ours
        self._kinds = kinds
        self._folders = [ours, *other_folders(ours.repo)]
        # In llama.cpp's flat layout, a file that seems to be this repository's may belong to one with a longer name.
        trusted = [folder for folder in self._folders if not folder.is_flat or folder.folder == model.parent]
        files = listing or {name for folder in trusted for name in folder.gguf_files()}
        self._model = self._name_of(model, files)
        self._is_converted = listing is not None and model.parent == ours.folder and self._model not in listing
        self.name: str | None = None
        if self._is_converted and not _PROCESSOR_FILES.isdisjoint(files):
            self.name = projector_beside(model).name
        elif not is_projector(self._model):
            self.name = select_projector(files, self._model)

    def _name_of(self, model: Path, files: Collection[str]) -> str:
        """Return the model's name in the repository, with its folder there."""
        for name in files:
            if model in (Path(self._ours.repo, name), *(folder.path(name) for folder in self._folders)):
                return name
        return model.name

    def on_disk(self) -> Path | None:
        assert self.name
        return next(filter(None, (folder.find(self.name) for folder in self._folders)), None)

    def header(self) -> GGUFFile | None:
        assert self.name
        if self._is_known_to_be_absent():
            return None
        if self._is_converted:
            raise FileError(f"{self._ours.repo}: its image encoder is not converted yet; `syclama pull` does that")
        try:
            hub.list_files(self._ours.repo)  # Unlike a download, this gives up at once if there is no network.
        except FileError as error:
            return read(self._substitute(error))
        return read_header(self._ours.repo, self.name)

    def bring(self, progress: Progress | None) -> Path | None:
        """Download or convert the projector. If the hub cannot be reached, another one on disk will do."""
        if self._is_known_to_be_absent():
            return None
        try:
            files = hub.list_files(self._ours.repo)
        except FileError as error:
            return self._substitute(error)
        try:
            path = self._from_hub(files, progress)
        except UnsupportedFileError as error:
            self._remember(str(error))
            raise
        if path is None:
            self._remember("")
        return path

    def _from_hub(self, files: list[str], progress: Progress | None) -> Path | None:
        ours = self._ours
        if self._is_converted:
            path = projector_beside(ours.path(self._model))
            outtype = path.stem.rpartition("-")[2]
            return path if convert_projector(ours.repo, files, path, outtype, progress) else None
        # The publisher may have renamed the file since the listing was saved.
        name = self.name if self.name in files else select_projector(files, self._model)
        if name is None:
            return None
        projector_type(read_header(ours.repo, name), self._kinds)
        path = download_and_check(ours, name, progress)
        if name != self.name:
            ours.save_listing([name, *((ours.saved_listing() or set()) - {self.name or ""})])
        return path

    def _substitute(self, hub_error: FileError) -> Path:
        """Return the best projector on disk, such as one of another type, or else raise the hub's error."""
        for folder in self._folders:
            name = select_projector(folder.gguf_files(), self._model)
            if name and (path := folder.find(name)):
                return path
        raise FileError(f"the projector {self.name} is not on disk, and cannot be fetched: {hub_error}")

    # The hub is not asked again for a projector that is of no use, until other kinds are supported.

    @property
    def _refusal_file(self) -> Path:
        return self._ours.path(f"{self.name}{_REFUSAL_SUFFIX}")

    def _remember(self, reason: str) -> None:
        """An empty `reason` says that the model has no image encoder."""
        self._refusal_file.parent.mkdir(parents=True, exist_ok=True)
        self._refusal_file.write_text(f"{' '.join(self._kinds)}\n{reason}", encoding="utf-8", errors="replace")

    def _is_known_to_be_absent(self) -> bool:
        """Say whether an earlier try found no image encoder, or raise the error with which it refused one."""
        if not self._refusal_file.exists():
            return False
        kinds, _, reason = self._refusal_file.read_text(encoding="utf-8", errors="replace").partition("\n")
        if kinds.split() != list(self._kinds):
            return False
        if reason:
            raise UnsupportedFileError(reason)
        return True
