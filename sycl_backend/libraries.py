"""The libraries that Intel's wheels bring."""

import ctypes
import os
from functools import cache
from importlib import metadata
from pathlib import Path

import host_os
from sycl_backend.errors import Error


@cache
def _folder() -> Path:
    return host_os.library_folder(Path(str(metadata.distribution("intel-opencl-rt").locate_file(""))))


def location(name: str) -> Path:
    return _folder() / host_os.LIBRARIES[name]


def library_path(name: str) -> str:
    if not (path := location(name)).exists():
        raise Error(f"{path} is missing; reinstall syclama with its dependencies")
    return str(path)


def with_needs(name: str, mode: int = ctypes.RTLD_GLOBAL) -> str:
    """The library's path, once what it needs is loaded."""
    path = library_path(name)
    for needed in host_os.LIBRARY_NEEDS[name]:
        ctypes.CDLL(str(_folder() / needed), mode)
    return path


def load_oneccl() -> str:
    """Returns the path of its C API. Without MPI it talks through libfabric, which comes in the same folder."""
    if not location("oneccl").exists():
        raise Error('several ranks need oneCCL: pip install ".[multi]" in the clone')
    os.environ.setdefault("FI_PROVIDER_PATH", str(_folder() / "libfabric"))
    return with_needs("oneccl")


def register_cpu_runtime() -> None:
    """Make the wheel's CPU device visible beside the system's drivers. Its own .icd file holds a placeholder path."""
    runtime = library_path("cpu_runtime")
    # The system's loader, which may come first in the search, ignores OCL_ICD_FILENAMES. The first one loaded stays.
    ctypes.CDLL(with_needs("opencl", ctypes.RTLD_LOCAL))
    known = [name for name in os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep) if name]
    if runtime not in known:
        os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join([runtime, *known])
