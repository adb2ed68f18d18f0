"""The steps of a graph that reach past its own device: to the other ranks, or between a card and the CPU.

Each method adds a `HostStep`, which is a Python function that the graph calls between two kernels. That function gets
the device, and the addresses of the places that the step has named.
"""

from typing import Any, Protocol

import numpy as np

from graphs.attention import AttentionCall, AttentionSpec
from graphs.attention.merge import PartialResults, merge
from graphs.rows import Rows
from sycl_backend import CommandGraph, Device, HostStep, Scratch
from sycl_backend.oneccl import Communicator


class ExpertRunner(Protocol):
    """The CPU's runner, which has the offloaded experts."""

    def run_experts(self, layer: int, n_rows: int) -> None: ...


class Transfers:
    """Adds transfers to graphs. Graphs can be built at once, but run only when these two attributes are set."""

    communicator: Communicator  # This connects the ranks, if there are several.
    host: ExpertRunner  # This is needed if experts are offloaded.

    def __init__(self) -> None:
        self._in_transit: dict[str, np.ndarray] = {}  # These rows were sent and are not yet received.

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

        def run(device: Device, places: Any) -> None:
            padded = np.empty((rows.count, rows.stride), np.float32)
            n_values = (rows.count - 1) * rows.stride + rows.width  # The last row may have no padding after it.
            device.read_into(padded.reshape(-1)[:n_values], places["rows"])
            self._in_transit[name] = padded[:, : rows.width]

        graph.steps.append(HostStep("send", run, {"rows": rows.place}))

    def receive(self, graph: CommandGraph, name: str, rows: Rows) -> Rows:
        """Fill `rows` with what was sent under `name`, and return them."""

        def run(device: Device, places: Any) -> None:
            padded = np.zeros((rows.count, rows.stride), np.float32)
            padded[:, : rows.width] = self._in_transit.pop(name)
            device.write(places["rows"], padded)

        graph.steps.append(HostStep("receive", run, {"rows": rows.place}))
        return rows

    def run_host_experts(self, graph: CommandGraph, layer: int, n_rows: int) -> None:
        """Make the card's graph wait while the CPU runs a layer's offloaded experts."""

        def run(device: Device, places: Any) -> None:
            self.host.run_experts(layer, n_rows)

        graph.steps.append(HostStep("experts", run, {}))
