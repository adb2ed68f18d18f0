"""From what a user calls a model to a GGUF file on disk, through the cache."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from gguf_io import hub
from gguf_io.conversion import convert_repository
from gguf_io.errors import FileError
from gguf_io.progress import Progress
from gguf_io.reader import read

PREFERRED_QUANTS = ("Q4_K_M", "Q8_0", "Q4_0")
CONVERTED_TYPE = "q8_0"

# Vision projectors, and the parts of a split file.
_NOT_A_WHOLE_MODEL = re.compile(r"mmproj|-\d{5}-of-\d{5}\.gguf$", re.IGNORECASE)


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME", "")
    # The XDG specification says to ignore a relative path.
    return (Path(base) if os.path.isabs(base) else Path.home() / ".cache") / "syclama"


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
    if hub.means_repository(name_or_path):
        return fetch(name, progress, prefer)
    raise FileError(f"{name}: no such file")


def fetch(repo: str, progress: Progress | None = None, prefer: Sequence[str] = PREFERRED_QUANTS) -> Path:
    """A repository's model: from the cache, or else its GGUF file downloaded, or else its safetensors converted.

    Among GGUF files, the first quantization in `prefer` that is there wins, and failing that the first file.
    """
    if not hub.is_repository_name(repo):
        raise FileError(f"{repo!r} is not the name of a Hugging Face repository, which looks like OWNER/MODEL")
    folder = cache_folder() / "models" / repo
    try:
        # A file gets its name only when it is complete, so that no lock is needed to trust it.
        cached = _choose((path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")), prefer)
        return folder / cached if cached else _download(repo, folder, progress, prefer)
    except OSError as error:
        raise FileError(f"{folder}: cannot use the cache: {error.strerror}; XDG_CACHE_HOME moves it") from error


def _download(repo: str, folder: Path, progress: Progress | None, prefer: Sequence[str]) -> Path:
    files = hub.list_files(repo)
    name = _choose(files, prefer)
    if name is None and "config.json" not in files:
        raise FileError(f"{repo}: the repository has neither a model in a single GGUF file nor safetensors to convert")
    folder.mkdir(parents=True, exist_ok=True)
    if name is None:
        path = folder / f"{folder.name}-{CONVERTED_TYPE}.gguf"
        convert_repository(repo, files, path, CONVERTED_TYPE, progress)
        return path
    path = hub.download(repo, name, progress, folder)
    try:
        read(path)
    except FileError:
        path.unlink(missing_ok=True)
        raise
    return path


def _choose(files: Iterable[str], prefer: Sequence[str]) -> str | None:
    models = sorted(name for name in files if name.endswith(".gguf") and not _NOT_A_WHOLE_MODEL.search(name))
    for quant in prefer:
        # Whole names only: Q4_0 is not Q4_0_4_4, and F16 is not BF16.
        pattern = re.compile(rf"(?<![a-z0-9]){re.escape(quant)}[.-]", re.IGNORECASE)
        if match := next(filter(pattern.search, models), None):
            return match
    # An importance matrix is stored as GGUF too, though a model's name may also mention one.
    return min(models, key=lambda name: "imatrix" in name.lower(), default=None)
