"""All-reduce and all-gather between processes, through the C API of oneCCL, which is Intel's counterpart of NCCL."""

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
_ONECCL_FLOAT32 = 7
_ONECCL_SUM = 0

_ENVIRONMENT = {
    "CCL_PLUGIN": "ONECCL_LEGACY_CPU",
    "CCL_ATL_TRANSPORT": "ofi",
    "CCL_PROCESS_LAUNCHER": "none",
    "CCL_LOG_LEVEL": "error",
    # A worker thread would spin against the caller. On two cores that made each collective take 10 ms.
    "CCL_WORKER_OFFLOAD": "0",
}
# When all ranks are on one machine, they talk over the loopback interface.
_SINGLE_HOST_ENVIRONMENT = {"CCL_KVS_IFACE": "lo", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}


@contextmanager
def _without_standard_output() -> Iterator[None]:
    """Keep oneCCL off standard output. As it starts, it announces there even the setting that tells it to be quiet.

    If the user has asked for its log, that goes to standard error.
    """
    sys.stdout.flush()
    saved_stdout = os.dup(1)
    with open(os.devnull, "wb") as null_device:
        is_quiet = os.environ["CCL_LOG_LEVEL"] == "error"
        os.dup2(null_device.fileno() if is_quiet else 2, 1)
    try:
        yield
    finally:
        os.dup2(saved_stdout, 1)
        os.close(saved_stdout)


class CollectiveError(Error):
    """A call to oneCCL failed. Most often, another rank has died."""


class Communicator:
    """One rank's connection to a group of `size` ranks, of which `local_size` are on this machine."""

    def __init__(self, rank: int, size: int, local_rank: int, local_size: int) -> None:
        import cffi

        self.rank = rank
        self.size = size
        environment = _ENVIRONMENT | {"CCL_LOCAL_RANK": str(local_rank), "CCL_LOCAL_SIZE": str(local_size)}
        if local_size == size:
            environment |= _SINGLE_HOST_ENVIRONMENT
        # Variables that the user has set are kept.
        for name, value in environment.items():
            os.environ.setdefault(name, value)
        self._ffi = cffi.FFI()
        self._ffi.cdef(_DECLARATIONS)
        self._library = self._ffi.dlopen(libraries.load_oneccl())
        self._handle = self._ffi.new("void **")

    def _call(self, name: str, *arguments: Any) -> None:
        status = getattr(self._library, f"oneccl{name}")(*arguments)
        if status:
            cause = self._ffi.string(self._library.onecclGetErrorString(status)).decode()
            raise CollectiveError(f"oneCCL failed in {name}: {cause}")

    def unique_id(self) -> bytes:
        """Create the group's id. Rank 0 calls this, and sends the result to the other ranks."""
        identifier = self._ffi.new("UniqueId *")
        with _without_standard_output():
            self._call("GetUniqueId", identifier)
        return bytes(self._ffi.buffer(identifier))

    def join(self, unique_id: bytes) -> None:
        """Join the group. Every rank must call this, with rank 0's `unique_id`."""
        identifier = self._ffi.from_buffer("UniqueId *", unique_id)
        with _without_standard_output():
            self._call("CommInitRank", self._handle, self.size, identifier[0], self.rank)

    def all_reduce(self, device: Device, place: Pointer, count: int) -> None:
        """Replace `count` floats by their sums over the ranks."""

        def reduce(sent: Any, received: Any) -> None:
            self._call(
                "AllReduce", sent, received, count, _ONECCL_FLOAT32, _ONECCL_SUM, self._handle[0], self._ffi.NULL
            )

        self._run(reduce, device, place, count, place, count)

    def all_gather(self, device: Device, source: Pointer, count: int, target: Pointer) -> None:
        """Collect `count` floats from each rank into `target`, as [rank][count]."""

        def gather(sent: Any, received: Any) -> None:
            self._call("AllGather", sent, received, count, _ONECCL_FLOAT32, self._handle[0], self._ffi.NULL)

        self._run(gather, device, source, count, target, count * self.size)

    def _run(
        self,
        collective: Callable[[Any, Any], None],
        device: Device,
        source: Pointer,
        n_sent: int,
        target: Pointer,
        n_received: int,
    ) -> None:
        """Wait for the device, and call `collective` with host pointers to the floats to send and to receive."""
        device.wait()
        start = time.perf_counter()
        if device.hardware.family == "cpu":
            collective(self._ffi.cast("void *", source.address), self._ffi.cast("void *", target.address))
        else:
            # oneCCL reaches a GPU's memory only through Level Zero, and ours belongs to OpenCL.
            sent = device.read(source, n_sent)
            received = np.empty(n_received, np.float32)
            collective(self._ffi.from_buffer(sent), self._ffi.from_buffer(received))
            device.write(target, received)
        if device.profile:
            device.profile.seconds["collectives, with waiting"] += time.perf_counter() - start
