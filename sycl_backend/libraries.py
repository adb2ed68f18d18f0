"""Finds and loads the shared libraries that Intel's wheels install.

A library's `name` is a key of `host_os.LIBRARIES`, such as "opencl" or "onednn".

Calls into the libraries go through cffi. This file only loads them, and uses ctypes for that, because it runs during
`import syclama`, and cffi takes about 25 ms longer to import.
"""

import ctypes
import os
from functools import cache
from importlib import metadata
from pathlib import Path

import host_os
from sycl_backend.errors import Error


@cache
def _folder() -> Path:
    site_packages = Path(str(metadata.distribution("intel-opencl-rt").locate_file("")))
    return host_os.library_folder(site_packages)


def location(name: str) -> Path:
    """Return where a library should be, whether or not it is installed."""
    return _folder() / host_os.LIBRARIES[name]


def library_path(name: str) -> str:
    """Return the path of a library, and raise if it is not installed."""
    path = location(name)
    if not path.exists():
        raise Error(f"{path} is missing; reinstall syclama with its dependencies")
    return str(path)


def load_dependencies(name: str, mode: int = ctypes.RTLD_GLOBAL) -> str:
    """Load the libraries that a library depends on, and return its path."""
    path = library_path(name)
    for dependency in host_os.LIBRARY_DEPENDENCIES[name]:
        ctypes.CDLL(str(_folder() / dependency), mode)
    return path


def symbol_address(name: str, symbol: str) -> int:
    """Look up a symbol that cffi cannot declare, such as a C++ method whose mangled name is no C identifier."""
    function = ctypes.CDLL(library_path(name))[symbol]
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def load_oneccl() -> str:
    """Load what oneCCL depends on, and return the path of its C API."""
    if not location("oneccl").exists():
        raise Error('several ranks need oneCCL: pip install ".[multi]" in the clone')
    # Without MPI, oneCCL communicates through libfabric, whose providers come in the same folder.
    os.environ.setdefault("FI_PROVIDER_PATH", str(_folder() / "libfabric"))
    return load_dependencies("oneccl")


def register_cpu_runtime() -> None:
    """Make the wheel's CPU device visible beside the system's drivers. The wheel's .icd file has a placeholder path."""
    runtime = library_path("cpu_runtime")
    # The system's OpenCL loader may come first in the search path, and it ignores OCL_ICD_FILENAMES. Whichever loader
    # is loaded first stays, so load the wheel's now.
    ctypes.CDLL(load_dependencies("opencl", ctypes.RTLD_LOCAL))
    drivers = [path for path in os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep) if path]
    if runtime not in drivers:
        os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join([runtime, *drivers])
