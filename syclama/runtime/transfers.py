"""How a recording reaches past its own device: to the other ranks, or between a card and the CPU."""

from typing import Any

import numpy as np

from graphs.attention import AttentionCall, AttentionSpec
from graphs.attention.merge import PartialResults, merge
from graphs.rows import Rows
from sycl_backend import CommandGraph, Device, HostStep, Scratch
from sycl_backend.oneccl import Communicator


class Transfers:
    """A layout records with these, and its engine then fills in what they lead to."""

    communicator: Communicator
    host: Any  # the CPU's runner

    def __init__(self) -> None:
        self._mail: dict[str, np.ndarray] = {}

    def all_reduce(self, graph: CommandGraph, rows: Rows) -> None:
        def run(device: Device, places: Any) -> None:
            self.communicator.all_reduce(device, places["rows"], rows.count * rows.stride)

        graph.steps.append(HostStep("all-reduce", run, {"rows": rows.place}))

    def join_attention(self, graph: CommandGraph, spec: AttentionSpec, call: AttentionCall, n_ranks: int) -> None:
        """Each rank has attended to its own keys. All of them merge all results, by their log-sum-exp."""
        n_rows, size = spec.n_rows * spec.n_heads, spec.cache.layout.head_dim_v
        assert call.out.stride == spec.n_heads * size
        outs, sums = (Scratch(("gathered", name), 4 * n_ranks * n_rows * w) for name, w in (("out", size), ("lse", 1)))

        def run(device: Device, places: Any) -> None:
            self.communicator.all_gather(device, places["out"], n_rows * size, places["outs"])
            self.communicator.all_gather(device, places["lse"], n_rows, places["sums"])

        places = {"out": call.out.place, "lse": call.lse.at(0), "outs": outs.at(0), "sums": sums.at(0)}
        graph.steps.append(HostStep("all-gather", run, places))
        parts = PartialResults(outs, sums, n_ranks, (n_rows, spec.n_heads, 1), size)
        merge(graph, spec, call, parts, carry=False, finish=False, grouped=False)

    def send(self, graph: CommandGraph, name: str, rows: Rows) -> None:
        def run(device: Device, places: Any) -> None:
            flat = np.empty((rows.count, rows.stride), np.float32)
            device.read_into(flat.reshape(-1)[: (rows.count - 1) * rows.stride + rows.width], places["rows"])
            self._mail[name] = flat[:, : rows.width]

        graph.steps.append(HostStep("send", run, {"rows": rows.place}))

    def receive(self, graph: CommandGraph, name: str, rows: Rows) -> Rows:
        def run(device: Device, places: Any) -> None:
            padded = np.zeros((rows.count, rows.stride), np.float32)
            padded[:, : rows.width] = self._mail.pop(name)
            device.write(places["rows"], padded)

        graph.steps.append(HostStep("receive", run, {"rows": rows.place}))
        return rows

    def visit_experts(self, graph: CommandGraph, layer: int, n_tokens: int) -> None:
        graph.steps.append(HostStep("experts", lambda device, places: self.host.run_experts(layer, n_tokens), {}))
