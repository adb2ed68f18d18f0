"""The tuner's entries on disk, one file each, for one device, driver and version of the code."""

import contextlib
import json
import signal
import threading
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from host_os import file_lock
from sycl_backend import Device, TuningKey
from sycl_backend.compiler import target_of
from sycl_backend.disk_cache import DiskCache, digest

Key = tuple[str, TuningKey | str, str]  # "trial" or "timing", the job, and the variant
Entry = dict[str, Any]  # {"fault": why}, {"speed": [...]}, {"begun": True}, or for a trial that passed {}
_KEPT_BYTES = 4 << 20


@cache
def _code_version() -> str:
    """Of all that makes and launches kernels."""
    from importlib import metadata

    root = Path(__file__).parents[2]
    files = (p for name in ("sycl_backend", "dequant", "graphs") for p in sorted((root / name).rglob("*.[pc][yl]")))
    return digest(metadata.version("onednn"), *(path.read_text(encoding="utf-8") for path in files))


@contextlib.contextmanager
def _catching_ctrl_c() -> Iterator[None]:
    """Commands let Ctrl-C end the process at once, which here would look like a candidate's doing."""
    main = threading.current_thread() is threading.main_thread()
    if lethal := main and signal.getsignal(signal.SIGINT) == signal.SIG_DFL:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        if lethal:
            signal.signal(signal.SIGINT, signal.SIG_DFL)


class Journal:
    def __init__(self, device: Device) -> None:
        self._facts, self._folder = device.facts, device.cache_folder
        self._disk_cache = DiskCache(self._folder / "tuning", _KEPT_BYTES)
        self.entries: dict[Key, Entry] = {}
        self._read()

    @cached_property
    def _prefix(self) -> str:
        facts = self._facts
        kernels = (
            facts.hardware.family,
            facts.hardware.isa,
            facts.hardware.lanes,
            facts.hardware.xmx,
            facts.hardware.amx,
            facts.hardware.block_2d,
            facts.hardware.compute_units,
        )
        return digest(target_of(facts), str(kernels), _code_version())[:16]

    def _file(self, key: Key) -> str:
        return f"{self._prefix}-{digest(repr(key))[:32]}"

    def _read(self) -> None:
        for data in self._disk_cache.starting_with(self._prefix) if self._disk_cache.folder.is_dir() else ():
            (kind, subject, variant), entry = json.loads(data)
            if kind == "timing":
                subject = TuningKey.of(subject["operation"], **dict(subject["parameters"]))
            self.entries[kind, subject, variant] = entry

    def write(self, key: Key, entry: Entry) -> None:
        self.entries[key] = entry
        self._disk_cache.put(self._file(key), json.dumps([key, entry], default=vars).encode(), durable="begun" in entry)

    def erase(self, key: Key) -> None:
        self.entries.pop(key, None)
        self._disk_cache.remove(self._file(key))

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Processes take turns, for the timings' sake. So an entry that is only begun is that of a dead one."""
        with file_lock(self._folder / "tuning.lock"):
            self.entries = {key: entry for key, entry in self.entries.items() if "begun" not in entry}
            self._read()
            yield

    @contextlib.contextmanager
    def attempting(self, key: Key) -> Iterator[None]:
        """The entry says that it is begun until it is written. If an exception comes first, there is none."""
        with _catching_ctrl_c():
            try:
                self.write(key, {"begun": True})
                yield
            finally:
                if "begun" in self.entries[key]:
                    self.erase(key)
