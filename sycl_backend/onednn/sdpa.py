"""Compiles oneDNN's graph for scaled dot-product attention (SDPA), and runs it on a device's queue."""

import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from sycl_backend.device import Device
from sycl_backend.errors import Error
from sycl_backend.memory import ALIGNMENT, Place, format_bytes, round_up
from sycl_backend.onednn.engine import engine_and_stream
from sycl_backend.onednn.graph import Partition, SdpaShape, logical_tensors, partition
from sycl_backend.onednn.library import COMPILED_SHAPES, library

# The caller supplies these tensors. Any other tensor that leaves a partition lives in the scratch memory.
_PORTS = ("q", "k", "v", "scale", "cap", "mask", "out", "lse")


class _CompiledPartition(NamedTuple):
    """A part of the graph, oneDNN's kernel for it, and the description of the scratchpad that the kernel needs."""

    partition: Partition
    handle: Any
    scratchpad: Any

    @property
    def scratchpad_bytes(self) -> int:
        return int(self.scratchpad.dims[0]) if self.scratchpad.ndims else 0


class Sdpa:
    """Attention of one shape, compiled for one device. Running it needs `scratch_bytes` of scratch memory."""

    def __init__(self, device: Device, shape: SdpaShape) -> None:
        self._device = device
        self._engine, self._stream = engine_and_stream(device)
        self._logical_tensors = logical_tensors(shape)
        partitions = partition(shape, device.hardware.kind)
        # oneDNN has no pattern with both a softcap and an additive mask, so only that graph may be several partitions.
        if not all(part.supported for part in partitions) or (len(partitions) > 1 and not shape.softcap):
            raise Error(
                f"oneDNN does not take the {shape.type} attention graph on {device.hardware.name}; use --attn tiled"
            )
        self._compiled = [self._compile(part) for part in partitions]

        # The scratch memory holds oneDNN's scratchpad, and then the tensors that pass between partitions.
        self.scratch_bytes = round_up(max(compiled.scratchpad_bytes for compiled in self._compiled), ALIGNMENT)
        self._intermediate_offsets: dict[str, int] = {}
        for part in partitions:
            for name in part.outputs:
                if name not in _PORTS:
                    self._intermediate_offsets[name] = self.scratch_bytes
                    self.scratch_bytes += round_up(shape.tensors[name].nbytes, ALIGNMENT)

    def _compile(self, part: Partition) -> _CompiledPartition:
        dnnl = library()
        handle = dnnl.create("graph_compiled_partition", part.handle)
        inputs = [self._logical_tensors[name] for name in part.inputs]
        outputs = [self._logical_tensors[name] for name in part.outputs]
        dnnl.call(
            "graph_partition_compile", part.handle, handle, len(inputs), inputs, len(outputs), outputs, self._engine
        )
        scratchpad = dnnl.ffi.new("logical_tensor *")
        dnnl.call("graph_compiled_partition_get_scratchpad_logical_tensor", handle, scratchpad)
        return _CompiledPartition(part, handle, scratchpad)

    def execute(self, ports: Mapping[str, Place], scratch: Place, scratch_bytes: int) -> None:
        """Run attention, and wait until it has ended. `ports` has the tensors that `SdpaShape.tensors` describes."""
        if self.scratch_bytes > scratch_bytes:
            raise Error(
                f"oneDNN wants {format_bytes(self.scratch_bytes)} of scratch where {format_bytes(scratch_bytes)} "
                f"was planned, so it has not fused this shape; use --attn tiled"
            )
        places = dict(ports)
        for name, offset in self._intermediate_offsets.items():
            places[name] = scratch.at(offset)
        # On a CPU, oneDNN runs on the host, and does not wait for the launches that are queued.
        if self._device.hardware.kind == "cpu":
            self._device.wait()
        start = time.perf_counter()
        for compiled in self._compiled:
            self._execute_partition(compiled, places, scratch)
        # While profiling, each launch has been waited for, so all of this time is oneDNN's.
        if self._device.profile:
            self._device.profile.seconds["oneDNN SDPA"] += time.perf_counter() - start

    def _tensor(self, logical_tensor: Any, place: Place) -> Any:
        dnnl = library()
        return dnnl.create("graph_tensor", logical_tensor, self._engine, dnnl.pointer(place.at(0).address))

    def _execute_partition(self, compiled: _CompiledPartition, places: Mapping[str, Place], scratch: Place) -> None:
        dnnl = library()
        inputs = [self._tensor(self._logical_tensors[name], places[name]) for name in compiled.partition.inputs]
        outputs = [self._tensor(self._logical_tensors[name], places[name]) for name in compiled.partition.outputs]
        scratchpad = self._tensor(compiled.scratchpad, scratch)
        try:
            dnnl.call(
                "graph_sycl_interop_compiled_partition_execute_v2",
                compiled.handle,
                self._stream,
                len(inputs),
                inputs,
                len(outputs),
                outputs,
                scratchpad,
                dnnl.ffi.NULL,
                dnnl.ffi.NULL,
            )
        finally:
            self._synchronize()

    def _synchronize(self) -> None:
        """Wait for oneDNN. Its work has no event of ours, so nothing else keeps its memory from being reused."""
        library().call("stream_wait", self._stream)


@lru_cache(maxsize=COMPILED_SHAPES)
def compiled_sdpa(device: Device, shape: SdpaShape) -> Sdpa:
    return Sdpa(device, shape)
