"""Lists and downloads the files of Hugging Face repositories, and reports each failure in one line."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gguf_io.errors import FileError
from gguf_io.progress import Progress
from gguf_io.retries import with_retries
from gguf_io.transfer import RemoteFile
from host_os import cache_folder, file_lock, remove_abandoned

LISTING_TIMEOUT_SECONDS = 20

_REPOSITORY_NAME = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_HEX_DIGEST = re.compile(r"[0-9a-f]{40,64}")
_WEIGHTS_FILE = re.compile(r"adapter_model\.safetensors|model(-\d+-of-\d+)?\.safetensors")
_CONFIG_FILES = (
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "1_Pooling/config.json",
    "2_Dense/config.json",
)


@contextmanager
def offline() -> Iterator[None]:
    """Forbid all threads to ask the hub during the body, as HF_HUB_OFFLINE does."""
    from huggingface_hub import constants

    # The library has read the variable into this constant, and looks at it before each request.
    was_offline = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline


def is_repository_name(name: str) -> bool:
    return _REPOSITORY_NAME.fullmatch(name) is not None


def is_file_name(name: str) -> bool:
    """Return whether a file of this name stays inside its repository's folder, on any system."""
    if not name.isprintable() or "\\" in name or ":" in name:
        return False
    return all(part not in ("", ".", "..") for part in name.split("/"))


def means_repository(name: str | os.PathLike[str]) -> bool:
    """Return whether a name that is not on disk should be looked up on the hub, and is not a mistyped path."""
    return (
        isinstance(name, str)
        and is_repository_name(name)
        and not name.lower().endswith((".gguf", ".safetensors", ".bin"))
        and not os.path.isdir(os.path.dirname(name))
    )


def split_name(name: str) -> tuple[str, str]:
    """Split `OWNER/MODEL[:SELECTOR]` into the repository and the selector: a quantization, a file or nothing."""
    repo, colon, selector = name.partition(":")
    if not is_repository_name(repo) or (colon and not is_file_name(selector)):
        raise FileError(
            f"{name!r} is not the name of a Hugging Face repository, which looks like OWNER/MODEL or OWNER/MODEL:QUANT"
        )
    return repo, selector


def hub_cache() -> Path:
    """Return Hugging Face's own cache folder."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def folder_name(repo: str) -> str:
    """Return the name of a repository's folder in Hugging Face's cache."""
    return f"models--{repo.replace('/', '--')}"


def list_files(repo: str) -> list[str]:
    import huggingface_hub

    api = huggingface_hub.HfApi()
    with as_file_errors(repo):
        listing = with_retries(lambda: api.model_info(repo, timeout=LISTING_TIMEOUT_SECONDS), known_online=False)
    return sorted(sibling.rfilename for sibling in listing.siblings or () if is_file_name(sibling.rfilename))


def download_parts(repo: str, names: list[str], folder: Path, progress: Progress | None) -> None:
    """Download the files of one model into `folder`. Each gets its name only when it is whole."""
    with _download_lock(repo, folder):
        if all((folder / name).is_file() for name in names):
            return  # Another process fetched them while this one waited for the lock.
        for name in names:
            remote = RemoteFile(repo, name, progress)
            # A part that an earlier try left may belong to a version that has since been replaced.
            if not remote.matches(folder / name):
                (folder / name).unlink(missing_ok=True)
                remote.download(folder, folder / name)


def download_configs(repo: str, files: list[str]) -> Path:
    """Download a checkpoint's configuration and tokenizer, and return their folder."""
    has_config = "config.json" in files or "adapter_config.json" in files
    if not has_config or not has_weights(files):
        raise FileError(f"{repo}: the repository has no config.json with safetensors weights to convert")
    with _download_lock(repo, hub_cache() / folder_name(repo) / "blobs"):
        paths = [_add_to_cache(repo, name) for name in _CONFIG_FILES if name in files]
    return paths[0].parent


def has_weights(files: Iterable[str]) -> bool:
    return any(map(_WEIGHTS_FILE.fullmatch, files))


def download_weights(repo: str, files: list[str], progress: Progress | None) -> None:
    """Download a checkpoint's safetensors into Hugging Face's own cache, where other tools share them."""
    for name in filter(_WEIGHTS_FILE.fullmatch, files):
        root = hub_cache() / folder_name(repo)
        blobs = root / "blobs"
        with _download_lock(repo, blobs):
            remote = RemoteFile(repo, name, progress)
            is_cached = (root / "snapshots" / remote.commit / name).exists()
            # The cache keeps a file's bytes under its digest. The library finds them there, and only adds the link.
            if not is_cached and _HEX_DIGEST.fullmatch(remote.etag) and not (blobs / remote.etag).exists():
                remote.download(blobs, blobs / remote.etag)
            _add_to_cache(repo, name)


def _add_to_cache(repo: str, name: str) -> Path:
    """Have the library download a file into its cache, unless it is there, and return the file's path."""
    import huggingface_hub
    from huggingface_hub.utils.tqdm import tqdm

    class HiddenBar(tqdm):
        """The library would otherwise draw a progress bar of its own."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "disable": True})

    return Path(with_retries(lambda: huggingface_hub.hf_hub_download(repo, name, tqdm_class=HiddenBar)))


@contextmanager
def _download_lock(repo: str, folder: Path) -> Iterator[None]:
    """Wait until no other process is downloading from the repository. `folder` is where the download will go."""
    with file_lock(cache_folder() / "locks" / folder_name(repo)), as_file_errors(repo):
        # The library's own partial files cannot be resumed, and a process that was killed leaves one behind.
        remove_abandoned(folder.rglob("*.incomplete"))
        yield


@contextmanager
def as_file_errors(repo: str) -> Iterator[None]:
    """Turn whatever the hub's client raises into a `FileError` that says what to do."""
    from huggingface_hub import errors

    # The library logs each retry, which would bury the one line that says what went wrong.
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    except FileError:
        raise
    except errors.GatedRepoError as error:
        raise FileError(
            f"{repo}: the repository is gated; accept its terms at https://huggingface.co/{repo} and set HF_TOKEN"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise FileError(f"{repo}: no such repository on Hugging Face; if it is private, set HF_TOKEN") from error
    except errors.HfHubHTTPError as error:
        status = f"{error.response.status_code} {error.response.reason_phrase}"
        raise FileError(f"{repo}: Hugging Face answered {status}") from error
    except errors.OfflineModeIsEnabled as error:
        raise FileError(f"{repo}: it is not in the cache, and HF_HUB_OFFLINE forbids downloading it") from error
    # Network failures are classes of the hub's HTTP and Xet clients, which change between its versions.
    except Exception as error:
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise FileError(f"{repo}: cannot download it from Hugging Face: {reason}") from error
    finally:
        logger.setLevel(level)
