"""Knows where a repository's GGUF files may lie on disk: in our cache, in Hugging Face's, or in llama.cpp's.

Ours has a folder `models/OWNER/MODEL` for each repository. The other two are only read. Both have Hugging Face's
layout, with a snapshot folder for each commit. Older versions of llama.cpp used a "flat" layout instead, with all files
in one folder and the repository in each name.
"""

import os
import uuid
from pathlib import Path
from typing import NamedTuple

from gguf_io import hub
from gguf_io.parts import part_names
from host_os import cache_folder

SYCLAMA = "syclama"
HUGGING_FACE = "Hugging Face"
LLAMA_CPP = "llama.cpp"

# The names of a repository's files are saved, so that which model a name means does not depend on what else is cached.
_LISTING_FILE = ".listing"


class RepoFolder(NamedTuple):
    """A folder with some of a repository's files. Its methods name a file by its path within the repository."""

    owner: str
    """This is the program whose cache holds the folder."""
    repo: str
    folder: Path
    is_flat: bool = False

    def path(self, name: str) -> Path:
        if self.is_flat:
            return self.folder / f"{self.repo}/{name}".replace("/", "_")
        return self.folder / name

    def gguf_files(self) -> set[str]:
        """Return the GGUF files on disk. A file gets its name only when it is complete, so no lock is needed."""
        if self.is_flat:
            prefix = f"{self.repo.replace('/', '_')}_"
            return {path.name.removeprefix(prefix) for path in self.folder.glob(f"{prefix}*.gguf")}
        return {path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*.gguf") if path.is_file()}

    def find(self, model: str) -> Path | None:
        """Return the path of a model, if all its parts are here."""
        if all(os.path.isfile(self.path(name)) for name in part_names(model)):
            return self.path(model)
        return None

    def saved_listing(self) -> set[str] | None:
        """Return the names of all files that the repository had on the hub, if we have saved them."""
        path = self.folder / _LISTING_FILE
        if not path.exists():
            return None
        return set(path.read_text(encoding="utf-8", errors="replace").splitlines())

    def save_listing(self, files: list[str]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        temporary = self.folder / f"{_LISTING_FILE}.{uuid.uuid4().hex}"
        try:
            temporary.write_text("\n".join(files), encoding="utf-8", errors="replace")
            temporary.replace(self.folder / _LISTING_FILE)
        finally:
            temporary.unlink(missing_ok=True)


def our_cache() -> Path:
    return cache_folder() / "models"


def llama_cpp_cache() -> Path:
    return Path(os.environ.get("LLAMA_CACHE") or cache_folder().with_name("llama.cpp"))


def hub_layout_caches() -> dict[str, Path]:
    """Return the caches that have Hugging Face's layout, by owner."""
    return {HUGGING_FACE: hub.hub_cache(), LLAMA_CPP: llama_cpp_cache()}


def our_folder(repo: str) -> RepoFolder:
    return RepoFolder(SYCLAMA, repo, our_cache() / repo)


def flat_folder(repo: str) -> RepoFolder:
    return RepoFolder(LLAMA_CPP, repo, llama_cpp_cache(), is_flat=True)


def other_folders(repo: str) -> list[RepoFolder]:
    """Return the folders in which other programs may keep a repository's files, the most current first."""
    folders = []
    for owner, cache in hub_layout_caches().items():
        for snapshot in _snapshots(cache / hub.folder_name(repo)):
            folders.append(RepoFolder(owner, repo, snapshot))
    return [*folders, flat_folder(repo)]


def _snapshots(repo_root: Path) -> list[Path]:
    """Return one repository's snapshot folders: that of the main branch, and then the others from the newest on."""
    # `huggingface_hub.scan_cache_dir` does not serve here. It visits every file of every repository, and it leaves out
    # a repository with one broken link or stale branch, whose model would then be downloaded again.
    main_ref = repo_root / "refs" / "main"
    main_commit = main_ref.read_text(errors="replace").strip() if os.path.isfile(main_ref) else ""
    return sorted(repo_root.glob("snapshots/*"), key=lambda path: (path.name != main_commit, -path.lstat().st_mtime))
