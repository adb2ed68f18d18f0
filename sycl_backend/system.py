"""Everything that depends on the operating system."""

import contextlib
import ctypes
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
# Where it is mounted, the files of its limit and its use, and what starts the keys of its page cache.
_CGROUP_V1 = "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_CGROUP_V2 = "sys/fs/cgroup", "memory.max", "memory.current", ""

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


def _container_room(root: Path) -> Iterator[int]:
    """What is left under the limit of this process's control group, and of each one above it."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, used, prefix = _CGROUP_V1 if controllers else _CGROUP_V2
        # Inside a container the mount is the group itself, and the longer paths do not exist.
        for ancestor in (own := Path(group.lstrip("/")), *own.parents):
            with contextlib.suppress(OSError, ValueError, KeyError):  # no such group, or no limit
                folder = root / mount / ancestor
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                droppable = sum(int(counts[f"{prefix}{kind}_file"]) for kind in ("active", "inactive"))
                yield max(0, int((folder / limit).read_text()) - int((folder / used).read_text()) + droppable)


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can be allocated without swapping or passing a container's limit."""
    available = int(_proc_field("meminfo", "MemAvailable")[0]) << 10
    return min([available, *_container_room(root)]) if (root / "proc/self/cgroup").exists() else available


def advise_huge_pages(address: int, nbytes: int) -> None:
    """A hint only: streaming weights through 4 KiB pages costs a TLB miss on each."""
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), mmap.MADV_HUGEPAGE)
