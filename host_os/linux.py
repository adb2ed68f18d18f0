"""Linux."""

import sys

assert sys.platform != "win32"

import contextlib
import ctypes
import fcntl
import math
import mmap
import os
import resource
import shlex
import signal
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from host_os.cards import GPU_DRIVER_ADVICE as GPU_DRIVER_ADVICE
from host_os.cards import missing_cards as missing_cards
from host_os.cards import vram_used_by_others as vram_used_by_others

HAS_RANKS = True
END_OF_INPUT = "Ctrl-D"
GIVE_WAY = "usleep"  # what a kernel calls, with a number of microseconds, to let go of its core
LIBRARIES = {
    "cpu_runtime": "libintelocl.so",
    "mpi": "libmpi.so.12",
    "oneccl": "libccl.so.2",
    "onednn": "libdnnl.so",
    "opencl": "libOpenCL.so.1",
    "sycl": "libsycl.so.9",
}
# These have no run path, so they find what they need only if it is loaded already.
_BASICS = ("libintlc.so.5", "libsvml.so", "libimf.so", "libirng.so")
LIBRARY_NEEDS = {
    "opencl": _BASICS,
    "onednn": (*_BASICS, "libtbb.so.12", "libsycl.so.9"),
    "oneccl": (*_BASICS, "libsycl.so.9", "libfabric.so.1", "libccl.so.2", "libccl.so.1", "libccl_legacy_cpu.so"),
}
NATIVE_HANDLE_SYMBOLS = {
    "context": "_ZNK4sycl3_V17context9getNativeEv",
    "device": "_ZNK4sycl3_V16device9getNativeEv",
    "queue": "_ZNK4sycl3_V15queue9getNativeERi",
}
# The files of a control group's limit and its use, and what starts the keys of its page cache.
_MEMORY_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_MEMORY_V2 = "memory.max", "memory.current", ""
_ARCH_PRCTL, _REQUEST_STATE, _TILE_DATA = 158, 0x1023, 18


def usual_caches() -> Path:
    return Path.home() / ".cache"


@contextlib.contextmanager
def file_lock(path: Path) -> Iterator[None]:
    """Wait until no other process holds the lock `path`. One that dies lets go. Without a folder there is no lock."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(held.enter_context(path.open("w")), fcntl.LOCK_EX)
        yield


def remove_abandoned(partial_files: Iterable[Path]) -> None:
    """Remove those that no process is writing. The kernel grants a lease to read only on such a file."""
    for path in partial_files:
        with contextlib.suppress(OSError), path.open("rb") as file:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # a broken lease otherwise ends its holder
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            path.unlink()


def open_to_read(path: Path) -> int:
    return os.open(path, os.O_RDONLY)


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    return os.preadv(descriptor, [buffer], offset)


def release_pages(mapping: mmap.mmap, start: int, nbytes: int) -> None:
    lead = start % mmap.PAGESIZE
    mapping.madvise(mmap.MADV_DONTNEED, start - lead, lead + nbytes)


def replace_file(file: IO[Any], target: Path) -> None:
    """Give an open file the name `target`. Those who have the old file open keep it."""
    os.replace(file.name, target)


def prepare_streams() -> None:
    """The locale has done that."""


def let_lines_be_edited() -> None:
    import readline  # noqa: F401 - it gives `input` editing and history


def is_closed_pipe(error: OSError) -> bool:
    return isinstance(error, BrokenPipeError)


def quoted(argument: str) -> str:
    return shlex.quote(argument)


def most_open_files() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1 << 20 if limit == resource.RLIM_INFINITY else limit


@contextlib.contextmanager
def keeping_signal_handlers() -> Iterator[None]:
    """The CPU runtime's compiler takes these signals over as it loads. At the first one, even one that was to be
    ignored, it would put back the handlers that it found, and so drop any that were set since."""
    sigaction, names = ctypes.CDLL(None).sigaction, ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "PIPE", "XFSZ")
    saved = {int(signal.Signals[f"SIG{name}"]): ctypes.create_string_buffer(256) for name in names}
    for number, action in saved.items():
        sigaction(number, None, action)
    try:
        yield
    finally:
        for number, action in saved.items():
            sigaction(number, action, None)


def library_folder(packages: Path) -> Path:
    """Where Intel's wheels put their libraries, whichever prefix pip used, given where they put `packages`."""
    return (packages / "../..").resolve()


def why_runtime_cannot_start(library: Path) -> str | None:
    return None


def why_runtime_is_hidden(library: Path) -> str | None:
    mapped = (Path(line.split(maxsplit=5)[-1]) for line in Path("/proc/self/maps").read_text().splitlines())
    for path in mapped:
        if path.name.startswith("libOpenCL.") and path.parent != library.parent:
            return f"{path} was loaded before our own OpenCL loader, and hides the CPU; import syclama first"
    return None


def _proc_field(file: str, key: str) -> list[str]:
    with open(f"/proc/{file}") as lines:
        return next(line.partition(":")[2].split() for line in lines if line.startswith(key))


def cpu_flags() -> frozenset[str]:
    return frozenset(_proc_field("cpuinfo", "flags"))


def is_amd() -> bool:
    return _proc_field("cpuinfo", "vendor_id") == ["AuthenticAMD"]


def _control_groups(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """The folder of this process's control group and of each one above it, and whether it is of version 1."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controllers and controller)
            # Inside a container the mount is the group itself, and the longer paths do not exist.
            for ancestor in (own := Path(group.lstrip("/")), *own.parents):
                yield mount / ancestor, bool(controllers)


def _container_room(root: Path) -> Iterator[int]:
    """What each control group's limit leaves."""
    for folder, is_old in _control_groups(root, "memory"):
        limit, used, prefix = _MEMORY_V1 if is_old else _MEMORY_V2
        with contextlib.suppress(OSError, ValueError, KeyError):  # no such group, or no limit
            counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            droppable = sum(int(counts[f"{prefix}{kind}_file"]) for kind in ("active", "inactive"))
            yield max(0, int((folder / limit).read_text()) - int((folder / used).read_text()) + droppable)


def _container_cores(root: Path) -> Iterator[int]:
    """The cores that each control group's quota can keep busy."""
    for folder, is_old in _control_groups(root, "cpu"):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_old else ("cpu.max",)
        with contextlib.suppress(OSError, ValueError):  # no such group, or no limit
            quota, period = (int(word) for name in files for word in (folder / name).read_text().split())
            if quota > 0:
                yield math.ceil(quota / period)


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores within this process's affinity and its container's quota. A core's threads share its units."""
    lists = (root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list" for cpu in os.sched_getaffinity(0))
    cores = {siblings.read_text() if siblings.exists() else siblings for siblings in lists}
    return min([len(cores), *_container_cores(root)])


def permit_tiles() -> bool:
    """Ask for AMX's registers, without which its first instruction kills the process."""
    return ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_STATE, _TILE_DATA) == 0


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can be allocated without swapping or passing a container's limit."""
    available = int(_proc_field("meminfo", "MemAvailable")[0]) << 10
    return min([available, *_container_room(root)])


def advise_huge_pages(address: int, nbytes: int) -> None:
    """A hint only: streaming weights through 4 KiB pages costs a TLB miss on each."""
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), mmap.MADV_HUGEPAGE)
