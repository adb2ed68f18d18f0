"""The steps of a graph that reach past its own device: to the other ranks, to the next card, or to the CPU.

Each method adds a `HostStep`, which is a Python function that the graph calls between two kernels. That function gets
the device, and the addresses of the places that the step has named.
"""

import threading
from collections import deque
from contextlib import suppress
from typing import Any, Protocol

import numpy as np

from graphs.attention import AttentionCall, AttentionSpec
from graphs.attention.merge import PartialResults, merge
from graphs.rows import ROW_STEP, Rows
from sycl_backend import Buffer, CommandGraph, Device, HostStep, Place, Scratch, round_up
from sycl_backend.oneccl import Communicator
from syclama.layers.network import Network
from syclama.runtime.host_jobs import HostJob


class HostRunner(Protocol):
    """The CPU's runner, which has the offloaded weights."""

    device: Device

    def start_job(self, job: HostJob, n_rows: int) -> None:
        """Do as `run_job` does, but leave it to the caller to wait for `device`."""

    def run_job(self, job: HostJob, n_rows: int) -> None:
        """Turn the rows in `Transfers.to_host` into results in `Transfers.from_host`, and wait for those."""


class _InTransit(threading.local):
    """The rows that were sent and are not yet received. Each part of a batch has a thread, and so its own rows."""

    def __init__(self) -> None:
        self.rows: dict[str, np.ndarray] = {}


class Transfers:
    """Adds transfers to graphs. Graphs can be built at once, but run only when these attributes are set."""

    communicator: Communicator  # This connects the ranks, if there are several.
    host: HostRunner  # This is needed if tensors are offloaded.
    host_network: Network
    # A job's input and its results pass through this pinned memory, where the CPU's kernels work on them in place.
    to_host: Buffer
    from_host: Buffer

    def __init__(self) -> None:
        self._in_transit = _InTransit()
        # Rows that have been received leave their array here, so only the first batch of a larger size allocates one.
        self._spare_arrays: deque[np.ndarray] = deque()

    def all_reduce(self, graph: CommandGraph, rows: Rows) -> None:
        """Replace `rows` with their sum over all ranks."""

        def run(device: Device, places: Any) -> None:
            self.communicator.all_reduce(device, places["rows"], rows.count * rows.stride)

        graph.steps.append(HostStep("all-reduce", run, {"rows": rows.place}))

    def merge_attention(self, graph: CommandGraph, spec: AttentionSpec, call: AttentionCall, n_ranks: int) -> None:
        """Gather each rank's attention over its own keys, and merge the results by their log-sum-exp on all ranks."""
        n_results = spec.n_rows * spec.n_heads
        head_dim = spec.cache.layout.head_dim_v
        assert call.out.stride == spec.n_heads * head_dim
        # These hold every rank's float32 results, in the order [rank, row, head].
        all_out = Scratch(("gathered", "out"), 4 * n_ranks * n_results * head_dim)
        all_lse = Scratch(("gathered", "lse"), 4 * n_ranks * n_results)

        def run(device: Device, places: Any) -> None:
            self.communicator.all_gather(device, places["out"], n_results * head_dim, places["all_out"])
            self.communicator.all_gather(device, places["lse"], n_results, places["all_lse"])

        places = {"out": call.out.place, "lse": call.lse.at(0), "all_out": all_out.at(0), "all_lse": all_lse.at(0)}
        graph.steps.append(HostStep("all-gather", run, places))
        parts = PartialResults(all_out, all_lse, n_ranks, (n_results, spec.n_heads, 1), head_dim)
        merge(graph, spec, call, parts, accumulate=False, is_last=False, grouped=False)

    def send(self, graph: CommandGraph, name: str, rows: Rows) -> None:
        """Copy `rows` to host memory, where the other device's `receive` finds them under `name`."""
        assert rows.stride == round_up(rows.width, ROW_STEP)
        n_values = rows.count * rows.stride

        def run(device: Device, places: Any) -> None:
            array = self._take_array(n_values)
            device.read_into(array[:n_values], places["rows"])
            self._in_transit.rows[name] = array

        graph.steps.append(HostStep("send", run, {"rows": rows.place}))

    def _take_array(self, n_values: int) -> np.ndarray:
        with suppress(IndexError):
            array = self._spare_arrays.popleft()
            if array.size >= n_values:
                return array
        return np.empty(n_values, np.float32)

    def receive(self, graph: CommandGraph, name: str, rows: Rows) -> Rows:
        """Fill `rows` with what was sent under `name`, and return them."""

        def run(device: Device, places: Any) -> None:
            array = self._in_transit.rows.pop(name)
            device.queue_write(places["rows"], array[: rows.count * rows.stride])
            self._spare_arrays.append(array)

        graph.steps.append(HostStep("receive", run, {"rows": rows.place}))
        return rows

    def round_trip(self, graph: CommandGraph, job: HostJob, sent: Place, results: Rows) -> None:
        """Make the card's graph wait while the CPU turns what is `sent` into `results`.

        The copy back is only queued. Yet the CPU cannot overwrite its source too early: every job begins by waiting
        for a copy that is later in the same queue, or in that of a card which has waited for this one's results.
        """
        n_rows = int(results.count)
        sent_bytes = job.sent_bytes(n_rows)
        result_bytes = job.result_bytes(n_rows)

        def run(device: Device, places: Any) -> None:
            device.copy(self.to_host, places["sent"], sent_bytes)
            device.wait()
            self.host.run_job(job, n_rows)
            device.copy(places["results"], self.from_host, result_bytes)

        graph.steps.append(HostStep("round trip", run, {"sent": sent, "results": results.place}))
