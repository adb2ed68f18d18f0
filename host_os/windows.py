"""The Windows side of `host_os`. linux.py defines the same names.

Win32 is called through ctypes, which turns its error codes into Python's exceptions.
"""

import sys

assert sys.platform == "win32"

import contextlib
import ctypes
import errno
import io
import locale
import mmap
import msvcrt
import os
import struct
from collections.abc import Collection, Iterable
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import IO, Any

from host_os import dxgi
from host_os.common import DESKTOP_BYTES, Card

# A model cannot be split over several processes, because oneCCL is not made for Windows.
HAS_RANKS = False
# The user ends standard input with these keys.
END_OF_INPUT = "Ctrl-Z and Enter"
# A CPU kernel calls this function to give up its core. It does not sleep, since that takes a tick of up to 16 ms.
YIELD_FUNCTION = "SwitchToThread"
# A CPU kernel cannot call mincore and madvise, so only page faults read a mapped file.
HAS_MADVISE = False
# The first of these environment variables that is set names the parent of the cache folder.
CACHE_VARIABLES = ("XDG_CACHE_HOME", "LOCALAPPDATA")

# Intel's wheels install these libraries. Each finds its own dependencies, in the same folder.
LIBRARIES = {"cpu_runtime": "intelocl64.dll", "onednn": "dnnl.dll", "opencl": "OpenCL.dll", "sycl": "sycl9.dll"}
LIBRARY_DEPENDENCIES: dict[str, tuple[str, ...]] = {"opencl": (), "onednn": ()}
# These are the mangled names of the C++ methods that return the OpenCL handle under a SYCL object.
NATIVE_HANDLE_SYMBOLS = {
    "context": "?getNative@context@_V1@sycl@@AEBA_KXZ",
    "device": "?getNative@device@_V1@sycl@@AEBA_KXZ",
    "queue": "?getNative@queue@_V1@sycl@@AEBA_KAEAH@Z",
}

_GENERIC_READ = 1 << 31
_FILE_SHARE_READ_WRITE_DELETE = 7
_OPEN_EXISTING = 3
_INVALID_HANDLE_VALUE = -1
_ERROR_HANDLE_EOF = 38
_ENABLE_VIRTUAL_TERMINAL_PROCESSING = 4
_RELATION_PROCESSOR_CORE = 0
_CURRENT_PROCESS = c_void_p(-1)
_MAX_PATH_CHARACTERS = 32768
_MAX_READ_BYTES = 1 << 30

# NumPy spells these CPU features in another way than Linux does.
_LINUX_FLAG_NAMES = {"FMA3": "fma", "AVX512VNNI": "avx512_vnni"}

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateFileW.restype = ctypes.c_ssize_t


def _handle(descriptor: int) -> c_void_p:
    return c_void_p(msvcrt.get_osfhandle(descriptor))


def remove_abandoned(partial_files: Iterable[Path]) -> None:
    """Remove those of `partial_files` that no process is writing. Windows refuses to remove the others."""
    for path in partial_files:
        with contextlib.suppress(OSError):
            path.unlink()


def open_to_read(path: Path) -> int:
    """Return a file descriptor. Unlike with `os.open`, others may rename the file while it is open."""
    handle = _kernel32.CreateFileW(
        str(path), c_uint32(_GENERIC_READ), _FILE_SHARE_READ_WRITE_DELETE, None, _OPEN_EXISTING, 0, None
    )
    if handle == _INVALID_HANDLE_VALUE:
        raise ctypes.WinError(ctypes.get_last_error())
    return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    """Read into `buffer` from `offset` on. Return the number of bytes, which may be fewer than the buffer holds."""
    # An OVERLAPPED structure is four 64-bit words, of which the third is the offset.
    overlapped = (c_uint64 * 4)(0, 0, offset, 0)
    n_read = c_uint32()
    size = min(len(buffer), _MAX_READ_BYTES)
    first_byte = ctypes.c_char.from_buffer(buffer)
    if not _kernel32.ReadFile(_handle(descriptor), byref(first_byte), size, byref(n_read), overlapped):
        code = ctypes.get_last_error()
        if code != _ERROR_HANDLE_EOF:
            raise ctypes.WinError(code)
    return n_read.value


def release_pages(mapping: mmap.mmap, start: int, nbytes: int) -> None:
    """Do nothing. Windows takes a mapped file's pages back when it needs them."""


def advise_random_reads(mapping: mmap.mmap, start: int, nbytes: int) -> None:
    """Do nothing. Windows takes no such advice for a mapping."""


def request_pages(mapping: mmap.mmap, ranges: Iterable[tuple[int, int]]) -> None:
    """Start the disk on these ranges of a mapped file, and wait for none. Each is a page's start and a length."""
    import numpy as np

    # A WIN32_MEMORY_RANGE_ENTRY is an address and a length. The call is only a hint, so its failure is no error.
    entries = np.array(list(ranges), np.uint64).reshape(-1, 2)
    entries[:, 0] += np.frombuffer(mapping, np.uint8).ctypes.data
    _kernel32.PrefetchVirtualMemory(_CURRENT_PROCESS, c_size_t(len(entries)), c_void_p(entries.ctypes.data), 0)


def hold_off_writers(descriptor: int) -> None:
    """Do nothing. Windows refuses to truncate a file that is mapped."""


def admit_writers(descriptor: int) -> None:
    """Do nothing, as `hold_off_writers` does."""


def replace_file(file: IO[Any], target: Path) -> None:
    """Close `file`, and rename it to `target`.

    If someone has `target` open, it cannot be replaced. It is then moved aside, and a later call removes it.
    """
    file.close()
    try:
        os.replace(file.name, target)
    except PermissionError:
        aside = target.rename(target.with_name(f".{target.name}.{os.urandom(6).hex()}.old"))
        try:
            os.replace(file.name, target)
        except BaseException:
            aside.rename(target)
            raise
    suffix_length = len(".0123456789ab.old")
    remove_abandoned(path for path in target.parent.glob(".*.old") if path.name[:-suffix_length] == f".{target.name}")


def prepare_streams() -> None:
    """Make the standard streams UTF-8 in place of a code page, and make the console obey escape sequences."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.encoding != "utf-8":
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    with contextlib.suppress(OSError):
        standard_error = _handle(2)
        mode = c_uint32()
        if _kernel32.GetConsoleMode(standard_error, byref(mode)):
            _kernel32.SetConsoleMode(standard_error, mode.value | _ENABLE_VIRTUAL_TERMINAL_PROCESSING)


def let_lines_be_edited() -> None:
    """Do nothing. The console already gives `input` line editing and history."""


def is_closed_pipe(error: OSError) -> bool:
    # Windows often reports a write to a closed pipe as an invalid argument.
    return isinstance(error, BrokenPipeError) or (error.errno == errno.EINVAL and error.filename is None)


def quoted(argument: str) -> str:
    """Quote `argument` for PowerShell."""
    return "'" + argument.replace("'", "''") + "'"


def most_open_files() -> int:
    """Return a large number, since Windows sets no low limit on open sockets."""
    return 1 << 20


def keeping_signal_handlers() -> contextlib.AbstractContextManager[None]:
    """Do nothing. Only on Linux must signal handlers be restored after the OpenCL CPU runtime loads."""
    return contextlib.nullcontext()


def _fits_code_page(text: str) -> bool:
    return text.encode("mbcs", "replace").decode("mbcs") == text


def _short_path(path: str) -> str:
    """Return the path's 8.3 form, or else the path itself."""
    short = (ctypes.c_wchar * _MAX_PATH_CHARACTERS)()
    return short.value if _kernel32.GetShortPathNameW(path, short, len(short)) else path


def library_folder(site_packages: Path) -> Path:
    """Return the folder in which Intel's wheels put their libraries, and add it to the search path for DLLs."""
    folder = str((site_packages / "../../Library/bin").resolve())
    # Intel's libraries hold their own paths in the system's code page, and fail if that lacks a letter. They are
    # then loaded by the folder's short name. SYCL also looks up the long one, in the C locale's code page.
    needs_short_name = not _fits_code_page(folder)
    if needs_short_name:
        locale.setlocale(locale.LC_CTYPE, ".UTF8")
        folder = _short_path(folder)
    os.environ["PATH"] = os.pathsep.join([folder, os.environ.get("PATH", "")])
    # If the folder is missing, a later error names the library that is needed.
    with contextlib.suppress(OSError):
        os.add_dll_directory(folder)
        if needs_short_name:
            ctypes.CDLL(os.path.join(folder, LIBRARIES["sycl"]))
    return Path(folder)


def why_runtime_cannot_start(library: Path) -> str | None:
    """Explain why loading the CPU runtime `library` would fail, or return None."""
    if _fits_code_page(str(library)):
        return None
    return f"Intel's libraries cannot load from {library.parent}; install syclama in a folder with a name in A to Z"


def why_runtime_is_hidden(library: Path) -> str | None:
    """Explain why OpenCL does not list the CPU runtime `library`, if the reason is known."""
    if not ctypes.windll.shell32.IsUserAnAdmin():
        return None
    command = rf"reg add HKLM\SOFTWARE\Khronos\OpenCL\Vendors /v {library.name} /t REG_DWORD /d 0"
    return f"an administrator's terminal sees only registered drivers; use an ordinary one, or run once: {command}"


def cpu_flags() -> frozenset[str]:
    """Return the CPU's features by their Linux names. They come from NumPy, which knows neither AMX nor AVX-VNNI."""
    # Windows itself reports too few of them.
    from numpy._core._multiarray_umath import __cpu_features__

    return frozenset(_LINUX_FLAG_NAMES.get(name, name.lower()) for name, present in __cpu_features__.items() if present)


def cpu_model() -> tuple[int, int]:
    """Return the CPU's family and model numbers."""
    words = os.environ["PROCESSOR_IDENTIFIER"].split()  # It reads "Intel64 Family 6 Model 151 Stepping 2, ...".
    return int(words[2]), int(words[4])


def is_amd() -> bool:
    return "AuthenticAMD" in os.environ.get("PROCESSOR_IDENTIFIER", "")


def usable_cores() -> int:
    """Count the physical cores within this process's affinity."""
    process_mask = c_size_t()
    system_mask = c_size_t()
    _kernel32.GetProcessAffinityMask(_CURRENT_PROCESS, byref(process_mask), byref(system_mask))
    is_unrestricted = process_mask.value == system_mask.value

    # The first call asks for the size. The second fills in one record for each core.
    size = c_uint32()
    _kernel32.GetLogicalProcessorInformationEx(_RELATION_PROCESSOR_CORE, None, byref(size))
    records = (ctypes.c_char * size.value)()
    _kernel32.GetLogicalProcessorInformationEx(_RELATION_PROCESSOR_CORE, records, byref(size))

    count = 0
    offset = 0
    while offset < size.value:
        record_bytes, thread_mask = struct.unpack_from("<4xI24xQ", records, offset)
        if is_unrestricted or thread_mask & process_mask.value:
            count += 1
        offset += record_bytes
    return max(count, 1)


def permit_tiles() -> bool:
    """Return False, since AMX's tile registers are not used on Windows."""
    return False


def available_memory() -> int:
    """Return the bytes that can be allocated without swapping or passing the commit limit."""
    # A MEMORYSTATUSEX is eight 64-bit words, and starts with its own size.
    status = (c_uint64 * 8)(64)
    _kernel32.GlobalMemoryStatusEx(status)
    available_physical = status[2]
    available_to_commit = status[4]
    return int(min(available_physical, available_to_commit))


def trim_heap() -> None:
    """Do nothing. Windows returns large blocks to the system as they are freed."""


def advise_huge_pages(address: int, nbytes: int) -> None:
    """Do nothing. Huge pages take a privilege that users do not have."""


def vram_used_by_others(card: Card, allocated_bytes: int = 0) -> int:
    """Return the part of a card's memory that is beyond this process's budget. Without DXGI, assume a desktop."""
    budget = None
    with contextlib.suppress(OSError):
        budget = dxgi.memory_budget(ctypes.WinDLL("dxgi").CreateDXGIFactory1, card.luid)
    return DESKTOP_BYTES if budget is None else max(card.memory_bytes - budget, 0)


def why_no_gpu() -> str:
    return "if this machine has one, install Intel's current graphics driver, which includes OpenCL"


def missing_cards(offered: Collection[str]) -> list[str]:
    """Return nothing, since cards that the OpenCL driver does not offer are looked for only on Linux."""
    return []
