"""The Linux side of `host_os`. windows.py defines the same names."""

import sys

assert sys.platform != "win32"

import contextlib
import fcntl
import mmap
import os
import resource
import shlex
import signal
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import IO, Any

from host_os import cgroups
from host_os.cards import missing_cards as missing_cards
from host_os.cards import why_no_gpu as why_no_gpu
from host_os.vram import vram_used_by_others as vram_used_by_others

# A model can be split over several processes, the ranks.
HAS_RANKS = True
# The user ends standard input with these keys.
END_OF_INPUT = "Ctrl-D"
# A CPU kernel calls this function, with a number of microseconds, to give up its core.
YIELD_FUNCTION = "usleep"
# A CPU kernel can call mincore and madvise, to have parts of a mapped file read ahead.
HAS_MADVISE = True
# The first of these environment variables that is set names the parent of the cache folder.
CACHE_VARIABLES = ("XDG_CACHE_HOME",)

# Intel's wheels install these libraries.
LIBRARIES = {
    "cpu_runtime": "libintelocl.so",
    "mpi": "libmpi.so.12",
    "oneccl": "libccl.so.2",
    "onednn": "libdnnl.so",
    "opencl": "libOpenCL.so.1",
    "sycl": "libsycl.so.9",
}
# These have no run path, so they find their dependencies only if those are loaded already.
_COMPILER_RUNTIME = ("libintlc.so.5", "libsvml.so", "libimf.so", "libirng.so")
LIBRARY_DEPENDENCIES = {
    "opencl": _COMPILER_RUNTIME,
    "onednn": (*_COMPILER_RUNTIME, "libtbb.so.12", "libsycl.so.9"),
    "oneccl": (
        *_COMPILER_RUNTIME,
        "libsycl.so.9",
        "libfabric.so.1",
        "libccl.so.2",
        "libccl.so.1",
        "libccl_legacy_cpu.so",
    ),
}
# These are the mangled names of the C++ methods that return the OpenCL handle under a SYCL object.
NATIVE_HANDLE_SYMBOLS = {
    "context": "_ZNK4sycl3_V17context9getNativeEv",
    "device": "_ZNK4sycl3_V16device9getNativeEv",
    "queue": "_ZNK4sycl3_V15queue9getNativeERi",
}

_LIBC_DECLARATIONS = """
int sigaction(int number, const void *action, void *old_action);
long syscall(long number, ...);
int madvise(uintptr_t address, size_t length, int advice);
int malloc_trim(size_t pad);
"""
# This is more than any struct sigaction needs.
_SIGACTION_BYTES = 256
_SYS_ARCH_PRCTL = 158
_ARCH_REQ_XCOMP_PERM = 0x1023
_XFEATURE_XTILEDATA = 18


@cache
def _libc() -> tuple[Any, Any]:
    """Return a `cffi.FFI`, and the C library's functions that Python does not wrap."""
    import cffi

    ffi = cffi.FFI()
    ffi.cdef(_LIBC_DECLARATIONS)
    return ffi, ffi.dlopen(None)


def remove_abandoned(partial_files: Iterable[Path]) -> None:
    """Remove those of `partial_files` that no process has open for writing."""
    for path in partial_files:
        with contextlib.suppress(OSError), path.open("rb") as file:
            # If a lease is broken, its holder gets a signal. The default one would end this process.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            # The kernel grants a read lease only on a file that has no writer.
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            path.unlink()


def open_to_read(path: Path) -> int:
    """Return a file descriptor. Others may rename or replace the file while it is open."""
    return os.open(path, os.O_RDONLY)


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    """Read into `buffer` from `offset` on. Return the number of bytes, which may be fewer than the buffer holds."""
    return os.preadv(descriptor, [buffer], offset)


def release_pages(mapping: mmap.mmap, start: int, nbytes: int) -> None:
    """Drop a range of a mapped file from this process's resident memory. It can still be read afterwards."""
    misalignment = start % mmap.PAGESIZE
    mapping.madvise(mmap.MADV_DONTNEED, start - misalignment, misalignment + nbytes)


def advise_random_reads(mapping: mmap.mmap, start: int, nbytes: int) -> None:
    """Have a page fault in this range of a mapped file read only its own page."""
    misalignment = start % mmap.PAGESIZE
    mapping.madvise(mmap.MADV_RANDOM, start - misalignment, misalignment + nbytes)


def request_pages(mapping: mmap.mmap, ranges: Iterable[tuple[int, int]]) -> None:
    """Start the disk on these ranges of a mapped file, and wait for none. Each is a page's start and a length."""
    for start, nbytes in ranges:
        mapping.madvise(mmap.MADV_WILLNEED, start, nbytes)


def hold_off_writers(descriptor: int) -> None:
    """Make other processes wait if they open the file for writing or truncate it, until `admit_writers`.

    They wait for at most /proc/sys/fs/lease-break-time. Only a file's owner may do this, on most file systems.
    """
    with contextlib.suppress(OSError):
        # The holder of a lease gets a signal when a writer comes. The default one would end this process.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)


def admit_writers(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)


def replace_file(file: IO[Any], target: Path) -> None:
    """Rename an open file to `target`. Whoever has the old `target` open keeps its contents."""
    os.replace(file.name, target)


def prepare_streams() -> None:
    """Do nothing. On Linux the locale sets the standard streams' encoding, and terminals know escape sequences."""


def let_lines_be_edited() -> None:
    """Give `input` line editing and history."""
    import readline  # noqa: F401


def is_closed_pipe(error: OSError) -> bool:
    return isinstance(error, BrokenPipeError)


def quoted(argument: str) -> str:
    """Quote `argument` for the user's shell."""
    return shlex.quote(argument)


def most_open_files() -> int:
    """Return how many files this process may have open."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 1 << 20 if limit == resource.RLIM_INFINITY else limit


@contextlib.contextmanager
def keeping_signal_handlers() -> Iterator[None]:
    """Restore the signal handlers after the body, in which the OpenCL CPU runtime may load.

    That runtime's compiler takes these signals over as it loads. At the first signal, even one that was to be ignored,
    it would put back the handlers that it found, and so drop any that were set since.
    """
    ffi, libc = _libc()
    saved = {}
    for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "PIPE", "XFSZ"):
        number = signal.Signals[f"SIG{name}"]
        saved[number] = ffi.new("char[]", _SIGACTION_BYTES)
        libc.sigaction(number, ffi.NULL, saved[number])
    try:
        yield
    finally:
        for number, action in saved.items():
            libc.sigaction(number, action, ffi.NULL)


def library_folder(site_packages: Path) -> Path:
    """Return the folder in which Intel's wheels put their libraries, whichever prefix pip used."""
    return (site_packages / "../..").resolve()


def why_runtime_cannot_start(library: Path) -> str | None:
    """Return None, since Linux has no known obstacle to loading the CPU runtime `library`."""
    return None


def why_runtime_is_hidden(library: Path) -> str | None:
    """Explain why OpenCL does not list the CPU runtime `library`, if the reason is known."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        path = Path(line.split(maxsplit=5)[-1])
        if path.name.startswith("libOpenCL.") and path.parent != library.parent:
            return f"{path} was loaded before our own OpenCL loader, and hides the CPU; import syclama first"
    return None


def _proc_field(file: str, key: str) -> list[str]:
    """Return the words after the colon, in the first line of a file in /proc that starts with `key`."""
    with open(f"/proc/{file}") as lines:
        return next(line.partition(":")[2].split() for line in lines if line.startswith(key))


def cpu_flags() -> frozenset[str]:
    """Return the CPU's features, such as avx2 and avx512_vnni."""
    return frozenset(_proc_field("cpuinfo", "flags"))


def cpu_model() -> tuple[int, int]:
    """Return the CPU's family and model numbers."""
    return int(_proc_field("cpuinfo", "cpu family")[0]), int(_proc_field("cpuinfo", "model\t")[0])


def is_amd() -> bool:
    return _proc_field("cpuinfo", "vendor_id") == ["AuthenticAMD"]


def usable_cores(root: Path = Path("/")) -> int:
    """Count the physical cores within this process's affinity and its container's quota.

    The hyper-threads of a core share its vector units, so they count once.
    """
    cores = set()
    for cpu in os.sched_getaffinity(0):
        siblings = root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        cores.add(siblings.read_text() if siblings.exists() else f"only {cpu}")
    return min([len(cores), *cgroups.core_limits(root)])


def permit_tiles() -> bool:
    """Ask the kernel for AMX's tile registers, and tell whether it agreed. Otherwise AMX would kill the process."""
    ffi, libc = _libc()
    status = libc.syscall(
        _SYS_ARCH_PRCTL, ffi.cast("long", _ARCH_REQ_XCOMP_PERM), ffi.cast("long", _XFEATURE_XTILEDATA)
    )
    return bool(status == 0)


def available_memory(root: Path = Path("/")) -> int:
    """Return the bytes that can be allocated without swapping, or passing a container's limit or `ulimit -d`."""
    available_kib = int(_proc_field("meminfo", "MemAvailable")[0])
    limits = [available_kib << 10, *cgroups.memory_limits(root)]
    data_limit, _ = resource.getrlimit(resource.RLIMIT_DATA)
    if data_limit != resource.RLIM_INFINITY:
        data_kib = int(_proc_field("self/status", "VmData")[0])
        limits.append(max(0, data_limit - (data_kib << 10)))
    return min(limits)


def trim_heap() -> None:
    """Return freed memory to the system. glibc would keep it for this process."""
    _, libc = _libc()
    libc.malloc_trim(0)


def advise_huge_pages(address: int, nbytes: int) -> None:
    """Ask for transparent huge pages, because streaming weights through 4 KiB pages costs a TLB miss on each."""
    _, libc = _libc()
    libc.madvise(address, nbytes, mmap.MADV_HUGEPAGE)
