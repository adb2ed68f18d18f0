"""Adds the steps to a command graph that carry callers' arrays to the device and back.

Kernels work on an array in place if the device can reach its memory. Otherwise it is copied through the host.
"""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from dequant import F32, FORMATS, Strided, convert
from graphs.rows import Rows
from sycl_backend import CommandGraph, Device, HostStep, Place, Pointer, Scratch
from sycl_backend.interop import shares_context
from sycl_backend.memory import wrap_memory
from syclama.kv.arguments import INPUT_FORMATS
from syclama.kv.arrays import CallerArray, wrap_array

_MAX_ROW_STRIDE_BYTES = 1 << 32


def can_use_in_place(device: Device, array: CallerArray) -> bool:
    """Say whether the device's kernels can work on `array` where it is."""
    if array.queue:
        return shares_context(device, array.queue)
    return device.hardware.family == "cpu" and not array.is_numpy


def upload(graph: CommandGraph, name: str, array: np.ndarray) -> Scratch:
    """Add a step that copies `array` to the device, and return where it will be."""
    place = Scratch(name, array.nbytes)

    def write(device: Device, places: Mapping[str, Place]) -> None:
        device.write(places[name], array)

    graph.steps.append(HostStep("upload", write, {name: place}))
    return place


def input_rows(graph: CommandGraph, device: Device, name: str, array: CallerArray) -> Rows:
    """Return `array`, which is [tokens, heads, size], as f32 rows on the device with each token's heads side by side.

    Another type, or another order in memory, is converted on the device.
    """
    format = FORMATS[INPUT_FORMATS[array.dtype]]
    n_tokens, n_heads, size = array.shape
    if n_tokens and can_use_in_place(device, array):
        place, strides = _address_and_strides(array.view)
        if strides[2] != format.block_bytes:
            # Kernels need a head's values side by side, so the array's own library makes a dense copy.
            dense = wrap_array(name, array.view.copy(order="C"))
            place, strides = _address_and_strides(dense.view)
        source = Strided(place, format, strides[0], strides[1])
    else:
        source = Strided.dense(upload(graph, name, array.to_numpy()), format, n_heads, size)

    is_ready = format == F32 and source.inner_stride == 4 * size and 0 <= source.outer_stride < _MAX_ROW_STRIDE_BYTES
    if not is_ready:
        converted = Strided.dense(Scratch(f"converted {name}", 4 * n_tokens * n_heads * size), F32, n_heads, size)
        convert(graph, source, converted, (n_tokens, n_heads, size))
        source = converted
    return Rows(source.place.at(0), n_tokens, n_heads * size, source.outer_stride // 4)


def output_place(device: Device, name: str, array: CallerArray) -> Pointer:
    """Return where kernels should write `array`, which is new and dense. Call `download` after adding those kernels."""
    if can_use_in_place(device, array):
        place, _ = _address_and_strides(array.view)
        return place
    return Scratch(name, array.view.nbytes).at(0)


def download(graph: CommandGraph, place: Pointer, array: CallerArray) -> None:
    """Add a step that copies a result from its `output_place` into `array`, unless it was written in place."""

    def read(device: Device, places: Mapping[str, Place]) -> None:
        if array.queue:
            array.view[...] = device.read(places["result"], array.shape)
            array.queue.wait()
        else:
            device.read_into(array.view, places["result"])

    if isinstance(place.buffer, Scratch):
        graph.steps.append(HostStep("download", read, {"result": place}))


def _address_and_strides(view: Any) -> tuple[Pointer, tuple[int, ...]]:
    """Return the address of a NumPy or dpnp array's first value, and its strides in bytes."""
    if isinstance(view, np.ndarray):
        return wrap_memory(view.ctypes.data, view.nbytes, view).at(0), view.strides
    # This interface counts in values, and gives no strides for a dense array.
    interface = view.__sycl_usm_array_interface__
    strides = interface["strides"] or [prod(view.shape[axis + 1 :]) for axis in range(view.ndim)]
    address = interface["data"][0] + interface.get("offset", 0) * view.itemsize
    return wrap_memory(address, view.nbytes, view).at(0), tuple(stride * view.itemsize for stride in strides)
