"""Downloads from Hugging Face repositories, with progress, and with failures told in one line."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gguf_io.errors import FileError
from gguf_io.progress import Progress
from host_os import cache_folder, remove_abandoned, sole_use

LISTING_TIMEOUT_SECONDS = 20

_REPOSITORY_NAME = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_WEIGHTS_FILE = re.compile(r"adapter_model\.safetensors|model(-\d+-of-\d+)?\.safetensors")
_DESCRIPTION_FILES = (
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
    "1_Pooling/config.json",
    "2_Dense/config.json",
)


def is_repository_name(name: str) -> bool:
    return _REPOSITORY_NAME.fullmatch(name) is not None


def means_repository(name: str | os.PathLike[str]) -> bool:
    """Whether a name that is not on disk should be looked up on the hub, rather than reported as a mistyped path."""
    return (
        isinstance(name, str)
        and is_repository_name(name)
        and not name.lower().endswith((".gguf", ".safetensors", ".bin"))
        and not os.path.isdir(os.path.dirname(name))
    )


def cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def folder_name(repo: str) -> str:
    """In that cache."""
    return f"models--{repo.replace('/', '--')}"


def list_files(repo: str) -> list[str]:
    import huggingface_hub

    with _explained(repo):
        listing = huggingface_hub.HfApi().model_info(repo, timeout=LISTING_TIMEOUT_SECONDS)
    return sorted(sibling.rfilename for sibling in listing.siblings or ())


def download(repo: str, name: str, progress: Progress | None, folder: Path | None = None) -> Path:
    """Download one file into `folder`, or else Hugging Face's own cache. The library locks it and moves it in whole."""
    import huggingface_hub

    # The library starts a new partial file at each try, and one that was killed leaves its own behind.
    blobs = cache() / folder_name(repo) / "blobs"
    # It closes a file before it renames it, so those who clean up take turns with those who download.
    with sole_use(cache_folder() / "locks" / blobs.parent.name), _explained(repo):
        remove_abandoned((folder or blobs).rglob("*.incomplete"))
        bar = _progress_bar(f"Downloading {name}", progress)
        return Path(huggingface_hub.hf_hub_download(repo, name, local_dir=folder, tqdm_class=bar))


def download_description(repo: str, files: list[str], progress: Progress | None) -> Path:
    """Download a checkpoint's configuration and tokenizer, and return their folder."""
    if not {"config.json", "adapter_config.json"} & set(files) or not any(map(_WEIGHTS_FILE.fullmatch, files)):
        raise FileError(f"{repo}: the repository has no config.json with safetensors weights to convert")
    paths = [download(repo, name, progress) for name in _DESCRIPTION_FILES if name in files]
    return paths[0].parent


def download_weights(repo: str, files: list[str], progress: Progress | None) -> None:
    for name in filter(_WEIGHTS_FILE.fullmatch, files):
        download(repo, name, progress)


def _progress_bar(what: str, progress: Progress | None) -> Any:
    """The library reports progress to a tqdm class; this one draws nothing and calls `progress`."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "disable": True})

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if progress and self.total:
                progress(what, int(self.n), int(self.total))

    return Bar


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    from huggingface_hub import errors

    # The library logs each retry, which would bury the one line that says what went wrong.
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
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
