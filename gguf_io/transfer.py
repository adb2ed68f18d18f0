"""Downloads one large file from Hugging Face. It resumes where it stopped, in this process or a later one.

`huggingface_hub` deletes what it has received when a download fails, so we use only its HTTP session here.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any, BinaryIO

from gguf_io.errors import FileError
from gguf_io.progress import Progress
from gguf_io.retries import IncompleteResponse, with_retries
from host_os import replace_file

# The hub's CDN refuses to send more than 50 GB in one response.
MAX_RESPONSE_BYTES = 32 << 30
# A server that ignores ranges sends a file from its start. To reach a range, at most this much of it is thrown away.
MAX_SKIPPED_BYTES = 256 << 20

_PARTIAL_ENDING = ".partial"
_SHA256 = re.compile(r"[0-9a-f]{64}")


def partial_files(folder: Path) -> dict[Path, str]:
    """Map each unfinished download under `folder` to the name of its file in the repository."""
    # A partial file is called NAME.VERSION.partial.
    paths = folder.rglob(f"*.*{_PARTIAL_ENDING}")
    return {path: path.relative_to(folder).as_posix().rsplit(".", 2)[0] for path in paths}


class RemoteFile:
    """The current version of a file in a repository. Whoever downloads it holds the repository's lock."""

    def __init__(self, repo: str, name: str, progress: Progress | None) -> None:
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

        self._repo = repo
        self._name = name
        self._progress = progress
        self._url = hf_hub_url(repo, name)
        metadata = with_retries(lambda: get_hf_file_metadata(self._url, timeout=constants.HF_HUB_ETAG_TIMEOUT))
        self._size = metadata.size
        self._was_resumed = False
        self.etag = metadata.etag or ""
        self.commit = metadata.commit_hash or ""

    @property
    def size(self) -> int:
        if self._size is None:
            raise FileError(f"{self._repo}: the server does not give the size of {self._name}; use `syclama pull`")
        return self._size

    def read(self, start: int, end: int) -> bytes:
        """Fetch the bytes from `start` to `end`, and store nothing."""
        return with_retries(lambda: self._read_once(start, end))

    def _read_once(self, start: int, end: int) -> bytes:
        data = bytearray()
        with self._get(f"bytes={start}-{end - 1}") as response:
            position = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
            if start - position > MAX_SKIPPED_BYTES:
                raise FileError(f"{self._repo}: the server cannot send a part of {self._name}; use `syclama pull`")
            for chunk in response.iter_bytes():
                data += chunk[max(start - position, 0) : max(end - position, 0)]
                position += len(chunk)
                if position > end:  # A response that ends here is read to its end, so that its connection is reused.
                    break
        if position < end:
            raise IncompleteResponse(f"the connection closed at byte {position} of {self._size}")
        return bytes(data)

    def matches(self, path: Path) -> bool:
        """Compare a local file's size, and its SHA-256 too if the hub gives one, as it does for large files."""
        if not path.is_file() or not self._has_size(path.stat().st_size):
            return False
        if not _SHA256.fullmatch(self.etag):
            return True
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self.etag

    def download(self, folder: Path, target: Path) -> None:
        """Collect the bytes in a partial file under `folder`, and give it the name `target` once it is whole."""
        # The version is in the name, so that bytes of a file that has since been replaced are never continued.
        version = hashlib.sha256(f"{self.etag or self.commit} {self._size}".encode()).hexdigest()[:16]
        partial = folder / f"{self._name}.{version}{_PARTIAL_ENDING}"
        for path, name in partial_files(folder).items():
            if name == self._name and path != partial:
                path.unlink()
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        with partial.open("r+b") as file:
            for _attempt in range(2):
                if self._finish_download(file, partial):
                    os.fsync(file.fileno())
                    replace_file(file, target)
                    return
        raise FileError(f"{self._repo}: {self._name} arrived damaged twice; try again later")

    def _has_size(self, nbytes: int) -> bool:
        """Compare a size with the hub's. If the hub gives none, any size passes."""
        return self._size is None or self._size == nbytes

    def _finish_download(self, file: BinaryIO, partial: Path) -> bool:
        """Fetch the rest of the file. If its pieces do not add up to the hub's file, empty it and return False."""
        self._was_resumed = file.seek(0, os.SEEK_END) > 0
        with_retries(lambda: self._receive_rest(file), file.tell)
        file.flush()
        # Only a file that was put together from several responses is worth hashing.
        is_intact = self.matches(partial) if self._was_resumed else self._has_size(file.tell())
        if not is_intact:
            file.truncate(0)
        return is_intact

    def _receive_rest(self, file: BinaryIO) -> None:
        if self._size is None:
            self._receive(file, "")
            return
        while file.tell() < self._size:
            start = file.tell()
            end = min(self._size, start + MAX_RESPONSE_BYTES)
            if end < self._size:
                self._receive(file, f"bytes={start}-{end - 1}")
            else:
                self._receive(file, f"bytes={start}-" if start else "")
            if file.tell() < end:
                raise IncompleteResponse(f"the connection closed at byte {file.tell()} of {self._size}")

    def _receive(self, file: BinaryIO, byte_range: str) -> None:
        """Append one response to `file`."""
        with self._get(byte_range) as response:
            # A server that ignores ranges sends the whole file.
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                file.seek(0)
                file.truncate()
            self._was_resumed = file.tell() > 0
            for chunk in response.iter_bytes():
                file.write(chunk)
                if self._progress and self._size:
                    self._progress(f"Downloading {self._name}", file.tell(), self._size)

    @contextmanager
    def _get(self, byte_range: str) -> Iterator[Any]:
        """Yield a response whose body is still to be read. An empty `byte_range` asks for the whole file."""
        from huggingface_hub import constants, get_session
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        headers = build_hf_headers() | {"Accept-Encoding": "identity"}
        if byte_range:
            headers["Range"] = byte_range
        # The session follows the redirect to the CDN, and does not pass the token on to another host.
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream("GET", self._url, headers=headers, timeout=timeout) as response:
            hf_raise_for_status(response)
            yield response
