"""Compiling and running the SDPA graph on a device's own queue."""

import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from sycl_backend.device import Device
from sycl_backend.errors import Error
from sycl_backend.memory import ALIGNMENT, Place, format_bytes, round_up
from sycl_backend.onednn.engine import engine_and_stream
from sycl_backend.onednn.graph import Partition, SdpaShape, logical_tensors, partition
from sycl_backend.onednn.library import COMPILED_SHAPES, library

_PORTS = ("q", "k", "v", "scale", "cap", "mask", "out", "lse")


class Sdpa:
    def __init__(self, device: Device, shape: SdpaShape) -> None:
        self._engine, self._stream = engine_and_stream(device)
        self._device, self._logical = device, logical_tensors(shape)
        partitions = partition(shape, device.hardware.kind)
        # oneDNN has no pattern with both a softcap and an additive mask, so that graph runs in several partitions.
        if not all(part.supported for part in partitions) or (len(partitions) > 1 and not shape.softcap):
            raise Error(
                f"oneDNN does not take the {shape.type} attention graph on {device.hardware.name}; use --attn tiled"
            )
        self._stages = [(part, *self._compile(part)) for part in partitions]
        # The scratch memory holds oneDNN's scratchpad, and then the tensors that pass between partitions.
        self.scratch_bytes = round_up(max(pad.dims[0] if pad.ndims else 0 for _, _, pad in self._stages), ALIGNMENT)
        self._between: dict[str, int] = {}
        for name in (name for part in partitions for name in part.outputs if name not in _PORTS):
            self._between[name] = self.scratch_bytes
            self.scratch_bytes += round_up(shape.tensors[name].nbytes, ALIGNMENT)

    def _compile(self, part: Partition) -> tuple[Any, Any]:
        dnnl = library()
        compiled, scratchpad = dnnl.create("graph_compiled_partition", part.handle), dnnl.ffi.new("logical_tensor *")
        inputs, outputs = ([self._logical[name] for name in names] for names in (part.inputs, part.outputs))
        dnnl.call(
            "graph_partition_compile", part.handle, compiled, len(inputs), inputs, len(outputs), outputs, self._engine
        )
        dnnl.call("graph_compiled_partition_get_scratchpad_logical_tensor", compiled, scratchpad)
        return compiled, scratchpad

    def execute(self, ports: Mapping[str, Place], scratch: Place, scratch_bytes: int) -> None:
        """Run the graph to its end."""
        if self.scratch_bytes > scratch_bytes:
            raise Error(
                f"oneDNN wants {format_bytes(self.scratch_bytes)} of scratch where {format_bytes(scratch_bytes)} "
                f"was planned, so it has not fused this shape; use --attn tiled"
            )
        dnnl = library()
        places = {**ports, **{name: scratch.at(offset) for name, offset in self._between.items()}}

        def tensor(logical: Any, place: Place) -> Any:
            return dnnl.create("graph_tensor", logical, self._engine, dnnl.pointer(place.at(0).address))

        if self._device.hardware.kind == "cpu":  # there oneDNN runs on the host, which our launches do not hold back
            self._device.wait()
        began = time.perf_counter()
        for part, compiled, scratchpad in self._stages:
            inputs, outputs = (
                [tensor(self._logical[n], places[n]) for n in names] for names in (part.inputs, part.outputs)
            )
            pad, null = tensor(scratchpad, scratch), dnnl.ffi.NULL
            try:
                arguments = (compiled, self._stream, len(inputs), inputs, len(outputs), outputs, pad, null, null)
                dnnl.call("graph_sycl_interop_compiled_partition_execute_v2", *arguments)
            finally:
                self._synchronize()
        if self._device.profile:  # launches are waited for while profiling, so all of this time is oneDNN's
            self._device.profile.seconds["oneDNN SDPA"] += time.perf_counter() - began

    def _synchronize(self) -> None:
        """oneDNN's work has no event of ours, so nothing else keeps its workspace from going back to the arena."""
        library().call("stream_wait", self._stream)


@lru_cache(maxsize=COMPILED_SHAPES)
def compiled_sdpa(device: Device, shape: SdpaShape) -> Sdpa:
    return Sdpa(device, shape)
