"""oneCCL's collectives, through its C API."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from sycl_backend import libraries
from sycl_backend.device import Device
from sycl_backend.errors import Error
from sycl_backend.memory import Pointer

_DECLARATIONS = """
typedef struct { char data[4096]; } UniqueId;
const char *onecclGetErrorString(int);
int onecclGetUniqueId(UniqueId *);
int onecclCommInitRank(void **communicator, size_t n_ranks, UniqueId, int rank);
int onecclAllReduce(void *sent, void *received, size_t count, int type, int operation, void *communicator, void *queue);
int onecclAllGather(const void *sent, void *received, size_t count, int type, void *communicator, void *queue);
"""
_FLOAT32, _SUM = 7, 0
_SETTINGS = {
    "CCL_PLUGIN": "ONECCL_LEGACY_CPU",
    "CCL_ATL_TRANSPORT": "ofi",
    "CCL_PROCESS_LAUNCHER": "none",
    "CCL_LOG_LEVEL": "error",
    # A thread of its own would spin against the caller: on two cores that made each collective take 10 ms.
    "CCL_WORKER_OFFLOAD": "0",
}
_ON_ONE_HOST = {"CCL_KVS_IFACE": "lo", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}


@contextmanager
def _without_standard_output() -> Iterator[None]:
    """As it starts, oneCCL announces there even the setting that tells it to be quiet."""
    sys.stdout.flush()
    kept = os.dup(1)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno() if os.environ["CCL_LOG_LEVEL"] == "error" else 2, 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


class CollectiveError(Error):
    """Most often, another rank has died."""


class Communicator:
    """One rank's end. Settings that the environment has already are kept."""

    def __init__(self, rank: int, size: int, local_rank: int, local_size: int) -> None:
        import cffi

        self.rank, self.size = rank, size
        local = {"CCL_LOCAL_RANK": str(local_rank), "CCL_LOCAL_SIZE": str(local_size)}
        for name, value in (_SETTINGS | local | (_ON_ONE_HOST if local_size == size else {})).items():
            os.environ.setdefault(name, value)
        self._ffi = cffi.FFI()
        self._ffi.cdef(_DECLARATIONS)
        self._library = self._ffi.dlopen(libraries.load_oneccl())
        self._handle = self._ffi.new("void **")

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, f"oneccl{name}")(*arguments):
            raise CollectiveError(
                f"oneCCL failed in {name}: {self._ffi.string(self._library.onecclGetErrorString(status)).decode()}"
            )

    def unique_id(self) -> bytes:
        """Rank 0 makes it, and all ranks `join` with it."""
        with _without_standard_output():
            self._call("GetUniqueId", identity := self._ffi.new("UniqueId *"))
        return bytes(self._ffi.buffer(identity))

    def join(self, unique_id: bytes) -> None:
        identity = self._ffi.from_buffer("UniqueId *", unique_id)
        with _without_standard_output():
            self._call("CommInitRank", self._handle, self.size, identity[0], self.rank)

    def all_reduce(self, device: Device, place: Pointer, count: int) -> None:
        """Replace `count` floats by their sums over the ranks."""
        self._run(device, place, count, place, count, lambda a, b: ("AllReduce", a, b, count, _FLOAT32, _SUM))

    def all_gather(self, device: Device, source: Pointer, count: int, target: Pointer) -> None:
        self._run(device, source, count, target, count * self.size, lambda a, b: ("AllGather", a, b, count, _FLOAT32))

    def _run(
        self,
        device: Device,
        source: Pointer,
        n_sent: int,
        target: Pointer,
        n_received: int,
        call: Callable[[Any, Any], Any],
    ) -> None:
        device.wait()
        began, ffi = time.perf_counter(), self._ffi
        if device.hardware.family == "cpu":
            self._call(
                *call(*(ffi.cast("void *", place.address) for place in (source, target))), self._handle[0], ffi.NULL
            )
        else:  # oneCCL reaches a GPU's memory through Level Zero only, and ours belongs to OpenCL
            sent, received = device.read(source, n_sent), np.empty(n_received, np.float32)
            self._call(*call(ffi.from_buffer(sent), ffi.from_buffer(received)), self._handle[0], ffi.NULL)
            device.write(target, received)
        if device.profile:
            device.profile.seconds["collectives, with waiting"] += time.perf_counter() - began
