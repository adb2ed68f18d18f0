"""Callers' arrays: checking them, and the recorded steps that carry them to and from the device."""

from collections.abc import Hashable, Mapping
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from dequant import F32, FORMATS, Strided, convert
from graphs.finite import check_rows
from graphs.rows import Rows
from sycl_backend import CommandGraph, Device, Error, HostStep, Pointer, Scratch
from sycl_backend.interop import shares_context
from sycl_backend.memory import wrap_memory
from syclama.checks import whole_number
from syclama.kv.kinds import Given, given, is_foreign

_INPUT_FORMATS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def checked_heads(name: str, array: Any, n_heads: int | None, size: int) -> Given:
    """`array`, if it is [tokens, heads, size] of a type that the device reads."""
    found = given(name, array)
    if found.type not in _INPUT_FORMATS:
        raise Error(f"{name} has type {found.type}, and must be {', '.join(_INPUT_FORMATS)}")
    if len(shape := found.shape) != 3 or shape[2] != size or n_heads not in (None, shape[1]):
        raise Error(f"{name} has shape {shape}, and this cache needs (tokens, {n_heads or 'heads'}, {size})")
    return found


def real_array(name: str, values: Any) -> np.ndarray:
    try:
        array = given(name, values).on_host() if is_foreign(values) else np.asarray(values)
    except (TypeError, ValueError) as error:
        raise Error(f"{name} is not an array: {error}") from None
    if array.dtype.kind not in "fiu" and array.dtype.name not in _INPUT_FORMATS:
        raise Error(f"{name} has type {array.dtype}, and must hold real numbers")
    return array


def row_counts(seq: Any, n_rows: int) -> dict[Hashable, int]:
    """Each sequence's number of rows, from a name or from a dict of them."""
    if not isinstance(seq, Mapping):
        return {sequence_name(seq): n_rows}
    counts = {name: whole_number(f"the row count of sequence {name!r}", count, 0) for name, count in seq.items()}
    if sum(counts.values()) != n_rows:
        raise Error(f"seq lists {sum(counts.values())} rows, {counts}, and the arrays have {n_rows}")
    return counts


def sequence_name(seq: Any) -> Hashable:
    if not isinstance(seq, Hashable):
        raise Error(f"a sequence is named by a number or a string, not by {seq!r}")
    return seq


def upload(graph: CommandGraph, name: str, array: np.ndarray) -> Scratch:
    place = Scratch(name, array.nbytes)
    graph.steps.append(HostStep("upload", lambda device, to: device.write(to[name], array), {name: place}))
    return place


def reaches(device: Device, array: Given) -> bool:
    """Whether the device's kernels can work on the array where it is."""
    if array.queue:
        return shares_context(device, array.queue)
    return device.hardware.family == "cpu" and not array.is_numpy


def _in_place(view: Any) -> tuple[Pointer, tuple[int, ...]]:
    """The address of a view's first value, and its strides in bytes."""
    if isinstance(view, np.ndarray):
        return wrap_memory(view.ctypes.data, view.nbytes, view).at(0), view.strides
    described = view.__sycl_usm_array_interface__
    steps = described["strides"] or [prod(view.shape[axis + 1 :]) for axis in range(view.ndim)]
    address = described["data"][0] + described.get("offset", 0) * view.itemsize
    return wrap_memory(address, view.nbytes, view).at(0), tuple(step * view.itemsize for step in steps)


def input_rows(graph: CommandGraph, device: Device, name: str, array: Given) -> Rows:
    """[tokens, heads, size] as f32 rows. Other types and orders of heads are changed on the device."""
    format, (n_tokens, n_heads, size) = FORMATS[_INPUT_FORMATS[array.type]], array.shape
    source = None
    if n_tokens and reaches(device, array):
        place, strides = _in_place(array.view)
        if strides[2] != format.block_bytes:
            place, strides = _in_place(given(name, array.view.copy(order="C")).view)
        source = Strided(place, format, strides[0], strides[1])
    source = source or Strided.dense(upload(graph, name, array.on_host()), format, n_heads, size)
    if format != F32 or source.inner_stride != 4 * size or not 0 <= source.outer_stride < 1 << 32:
        wide = Strided.dense(Scratch(f"wide {name}", 4 * n_tokens * n_heads * size), F32, n_heads, size)
        convert(graph, source, source := wide, (n_tokens, n_heads, size))
    return Rows(source.place.at(0), n_tokens, n_heads * size, source.outer_stride // 4)


class RangeCheck(NamedTuple):
    """Rows that must hold no NaN and no magnitude of `limit` or more, and the error's message if they do."""

    rows: Rows
    message: str
    limit: float = inf


def check_ranges(graph: CommandGraph, *checks: RangeCheck) -> list[Error]:
    """Once the recording has run, the list holds an error for each check that failed. Quantizing would hide a NaN."""
    faults: list[Error] = []
    found = upload(graph, "found", np.zeros(len(checks), np.int32))
    for index, check in enumerate(checks):
        check_rows(graph, check.rows, found.at(4 * index), check.limit)

    def judge(device: Device, at: Any) -> None:
        flags = device.read(at["found"], len(checks), np.int32)
        faults.extend(Error(check.message) for check, failed in zip(checks, flags, strict=True) if failed)

    graph.steps.append(HostStep("download", judge, {"found": found}))
    return faults


def output_place(device: Device, name: str, array: Given) -> Pointer:
    """Where kernels write `array`, which is new and dense. `deliver` follows them."""
    return _in_place(array.view)[0] if reaches(device, array) else Scratch(name, array.view.nbytes).at(0)


def deliver(graph: CommandGraph, place: Pointer, array: Given) -> None:
    def copy(device: Device, at: Any) -> None:
        if array.queue:
            array.view[...] = device.read(at["at"], array.shape)
            array.queue.wait()
        else:
            device.read_into(array.view, at["at"])

    if isinstance(place.buffer, Scratch):
        graph.steps.append(HostStep("download", copy, {"at": place}))
