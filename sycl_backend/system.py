"""Everything that depends on the operating system."""

import contextlib
import ctypes
import math
import mmap
import os
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from pathlib import Path

from sycl_backend.errors import Error

GPU_DRIVER_ADVICE = (
    "install Intel's OpenCL driver (the intel-opencl-icd package on Debian and Ubuntu, intel-compute-runtime on "
    "Fedora and Arch) and add your user to the render group"
)
HUGE_PAGE = 2 << 20
# The files of a control group's limit and its use, and what starts the keys of its page cache.
_MEMORY_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_MEMORY_V2 = "memory.max", "memory.current", ""
_ARCH_PRCTL, _REQUEST_STATE, _TILE_DATA = 158, 0x1023, 18

_LIBRARIES = {
    "cpu_runtime": "libintelocl.so",
    "oneccl": "libccl.so.2",
    "onednn": "libdnnl.so",
    "opencl": "libOpenCL.so.1",
    "sycl": "libsycl.so.9",
}
# The wheels' libOpenCL and libdnnl have no run path, so they find these only if they are loaded already.
_OPENCL_NEEDS = ("libintlc.so.5", "libsvml.so", "libimf.so", "libirng.so")
_ONEDNN_NEEDS = (*_OPENCL_NEEDS, "libtbb.so.12", "libsycl.so.9")
_ONECCL_NEEDS = (*_OPENCL_NEEDS, "libsycl.so.9", "libfabric.so.1", "libccl.so.2", "libccl.so.1", "libccl_legacy_cpu.so")


@cache
def _library_folder() -> Path:
    # The wheels put their libraries in <prefix>/lib, two levels above site-packages, whichever prefix pip used.
    return Path(str(metadata.distribution("intel-opencl-rt").locate_file("../.."))).resolve()


def library_path(name: str) -> str:
    path = _library_folder() / _LIBRARIES[name]
    if not path.exists():
        raise Error(f"{path} is missing; reinstall syclama with its dependencies")
    return str(path)


def load_onednn_dependencies() -> None:
    for name in _ONEDNN_NEEDS:
        ctypes.CDLL(str(_library_folder() / name), ctypes.RTLD_GLOBAL)


def load_oneccl() -> str:
    """Returns the path of its C API. Without MPI it talks through libfabric, which comes in the same folder."""
    folder = _library_folder()
    if not (folder / _LIBRARIES["oneccl"]).exists():
        raise Error('several ranks need oneCCL: pip install ".[multi]" in the clone')
    os.environ.setdefault("FI_PROVIDER_PATH", str(folder / "libfabric"))
    for name in _ONECCL_NEEDS:
        ctypes.CDLL(str(folder / name), ctypes.RTLD_GLOBAL)
    return library_path("oneccl")


def mpi_library() -> str:
    return str(_library_folder() / "libmpi.so.12")


def register_cpu_runtime() -> None:
    """Make the wheel's CPU device visible beside the system's drivers. Its own .icd file holds a placeholder path."""
    # The system's loader, which LD_LIBRARY_PATH can put first, ignores OCL_ICD_FILENAMES. The first one loaded stays.
    for name in (*_OPENCL_NEEDS, _LIBRARIES["opencl"]):
        ctypes.CDLL(str(_library_folder() / name))
    known = [name for name in os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep) if name]
    runtime = library_path("cpu_runtime")
    if runtime not in known:
        os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join([runtime, *known])


def foreign_opencl_loader() -> str | None:
    """The path of another OpenCL loader that this process has loaded."""
    mapped = (Path(line.split(maxsplit=5)[-1]) for line in Path("/proc/self/maps").read_text().splitlines())
    return next((str(p) for p in mapped if p.name.startswith("libOpenCL.") and p.parent != _library_folder()), None)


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
