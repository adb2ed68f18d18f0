"""Windows. linux.py says what each name is for."""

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
import time
from collections.abc import Collection, Iterable, Iterator
from ctypes import byref, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import IO, Any

from host_os.cards import DESKTOP_BYTES

GPU_DRIVER_ADVICE = "install Intel's current graphics driver, which includes OpenCL"
HAS_RANKS = False  # oneCCL is not made for Windows
END_OF_INPUT = "Ctrl-Z and Enter"
GIVE_WAY = "SwitchToThread"  # the shortest sleep is a tick of up to 16 ms
LIBRARIES = {"cpu_runtime": "intelocl64.dll", "onednn": "dnnl.dll", "opencl": "OpenCL.dll", "sycl": "sycl9.dll"}
LIBRARY_NEEDS: dict[str, tuple[str, ...]] = {"opencl": (), "onednn": ()}
NATIVE_HANDLE_SYMBOLS = {
    "context": "?getNative@context@_V1@sycl@@AEBA_KXZ",
    "device": "?getNative@device@_V1@sycl@@AEBA_KXZ",
    "queue": "?getNative@queue@_V1@sycl@@AEBA_KAEAH@Z",
}
_GENERIC_READ, _SHARE_ALL, _OPEN_EXISTING, _END_OF_FILE = 1 << 31, 7, 3, 38
_ESCAPE_SEQUENCES, _PROCESSOR_CORES, _THIS_PROCESS = 4, 0, c_void_p(-1)
_FLAGS = {"FMA3": "fma", "AVX512VNNI": "avx512_vnni"}  # that NumPy spells in another way than Linux

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateFileW.restype = ctypes.c_ssize_t


def _handle(descriptor: int) -> c_void_p:
    return c_void_p(msvcrt.get_osfhandle(descriptor))


def usual_caches() -> Path:
    return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local")


@contextlib.contextmanager
def file_lock(path: Path) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = held.enter_context(path.open("a")).fileno()
            while not _kernel.LockFile(_handle(descriptor), 0, 0, 1, 0):  # a call that waits would ignore Ctrl-C
                if ctypes.WinError(ctypes.get_last_error()).errno != errno.EACCES:
                    break
                time.sleep(0.1)
        yield


def remove_abandoned(partial_files: Iterable[Path]) -> None:
    """A file that Python has open cannot be removed."""
    for path in partial_files:
        with contextlib.suppress(OSError):
            path.unlink()


def open_to_read(path: Path) -> int:
    """Unlike with `os.open`, others may rename the file meanwhile."""
    handle = _kernel.CreateFileW(str(path), c_uint32(_GENERIC_READ), _SHARE_ALL, None, _OPEN_EXISTING, 0, None)
    if handle == -1:
        raise ctypes.WinError(ctypes.get_last_error())
    return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    place, count, size = (ctypes.c_uint64 * 4)(0, 0, offset, 0), c_uint32(), min(len(buffer), 1 << 30)  # an OVERLAPPED
    done = _kernel.ReadFile(_handle(descriptor), byref(ctypes.c_char.from_buffer(buffer)), size, byref(count), place)
    if not done and (code := ctypes.get_last_error()) != _END_OF_FILE:
        raise ctypes.WinError(code)
    return count.value


def release_pages(mapping: mmap.mmap, start: int, nbytes: int) -> None:
    """Windows takes them back when it needs them."""


def replace_file(file: IO[Any], target: Path) -> None:
    """A file that is open cannot be replaced, but it can be moved aside, and removed once it is closed."""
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
    remove_abandoned(path for path in target.parent.glob(".*.old") if path.name[:-17] == f".{target.name}")


def prepare_streams() -> None:
    """Pipes would be in a code page, and a console would show escape sequences as text."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.encoding != "utf-8":
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    with contextlib.suppress(OSError):
        if _kernel.GetConsoleMode(_handle(2), byref(mode := c_uint32())):
            _kernel.SetConsoleMode(_handle(2), mode.value | _ESCAPE_SEQUENCES)


def let_lines_be_edited() -> None:
    """The console does that."""


def is_closed_pipe(error: OSError) -> bool:
    return isinstance(error, BrokenPipeError) or (error.errno == errno.EINVAL and error.filename is None)


def quoted(argument: str) -> str:
    """For PowerShell."""
    return "'" + argument.replace("'", "''") + "'"


def most_open_files() -> int:
    return 1 << 20


def keeping_signal_handlers() -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def library_folder(packages: Path) -> Path:
    folder = str((packages / "../../Library/bin").resolve())
    # Intel's libraries hold their own paths in the system's code page, and fail if that lacks a letter. They are
    # therefore loaded by the folder's short name. SYCL also looks up the long one, in the C locale's code page.
    if is_foreign := not _suits_code_page(folder):
        locale.setlocale(locale.LC_CTYPE, ".UTF8")
        if _kernel.GetShortPathNameW(folder, short := (ctypes.c_wchar * 32768)(), len(short)):
            folder = short.value
    os.environ["PATH"] = os.pathsep.join([folder, os.environ.get("PATH", "")])
    with contextlib.suppress(OSError):  # the library that is missing will be named
        os.add_dll_directory(folder)
        if is_foreign:
            ctypes.CDLL(os.path.join(folder, LIBRARIES["sycl"]))
    return Path(folder)


def _suits_code_page(text: str) -> bool:
    return text.encode("mbcs", "replace").decode("mbcs") == text


def why_runtime_cannot_start(library: Path) -> str | None:
    if _suits_code_page(str(library)):
        return None
    return f"Intel's libraries cannot load from {library.parent}; install syclama in a folder with a name in A to Z"


def why_runtime_is_hidden(library: Path) -> str | None:
    if not ctypes.windll.shell32.IsUserAnAdmin():
        return None
    command = rf"reg add HKLM\SOFTWARE\Khronos\OpenCL\Vendors /v {library.name} /t REG_DWORD /d 0"
    return f"an administrator's terminal sees only registered drivers; use an ordinary one, or run once: {command}"


def cpu_flags() -> frozenset[str]:
    """Windows itself tells few. NumPy does not tell of AMX or AVX-VNNI."""
    from numpy._core._multiarray_umath import __cpu_features__

    return frozenset(_FLAGS.get(name, name.lower()) for name, present in __cpu_features__.items() if present)


def is_amd() -> bool:
    return "AuthenticAMD" in os.environ.get("PROCESSOR_IDENTIFIER", "")


def usable_cores() -> int:
    size, allowed, every = c_uint32(), c_size_t(), c_size_t()
    _kernel.GetProcessAffinityMask(_THIS_PROCESS, byref(allowed), byref(every))
    _kernel.GetLogicalProcessorInformationEx(_PROCESSOR_CORES, None, byref(size))
    _kernel.GetLogicalProcessorInformationEx(_PROCESSOR_CORES, cores := (ctypes.c_char * size.value)(), byref(size))
    count = offset = 0
    while offset < size.value:
        length, threads = struct.unpack_from("<4xI24xQ", cores, offset)
        count, offset = count + bool(allowed.value == every.value or threads & allowed.value), offset + length
    return max(count, 1)


def permit_tiles() -> bool:
    return False


def available_memory() -> int:
    _kernel.GlobalMemoryStatusEx(status := (ctypes.c_uint64 * 8)(64))  # a MEMORYSTATUSEX, which starts with its size
    physical, to_commit = status[2], status[4]
    return int(min(physical, to_commit))


def advise_huge_pages(address: int, nbytes: int) -> None:
    """They take a privilege that users do not have."""


def vram_used_by_others(address: str) -> int:
    return DESKTOP_BYTES


def missing_cards(offered: Collection[str]) -> list[str]:
    return []
