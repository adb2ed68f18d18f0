"""Callers' arrays: checking them, and the recorded steps that carry them to and from the device."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from dequant import F32, FORMATS, Strided, convert
from graphs.rows import Rows
from sycl_backend import Error, HostStep, Place, Recording, Scratch
from syclama.checks import whole_number

_INPUT_FORMATS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def checked_heads(name: str, array: Any, n_heads: int | None, size: int) -> np.ndarray:
    """`array`, if it is [tokens, heads, size] of a type that the device reads."""
    if not isinstance(array, np.ndarray):
        raise Error(f"{name} is a {type(array).__name__}, and must be a NumPy array")
    if array.dtype.name not in _INPUT_FORMATS or not array.dtype.isnative:
        raise Error(f"{name} has type {array.dtype}, and must be {', '.join(_INPUT_FORMATS)}")
    if array.ndim != 3 or array.shape[2] != size or n_heads not in (None, array.shape[1]):
        raise Error(f"{name} has shape {array.shape}, and this cache needs (tokens, {n_heads or 'heads'}, {size})")
    return array


def real_array(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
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


def upload(recording: Recording, name: str, array: np.ndarray) -> Scratch:
    place = Scratch(name, array.nbytes)
    recording.steps.append(HostStep("upload", lambda device, to: device.write(to[name], array), {name: place}))
    return place


def download(recording: Recording, place: Place, array: np.ndarray) -> None:
    recording.steps.append(HostStep("download", lambda device, at: device.read_into(array, at["at"]), {"at": place}))


def upload_rows(recording: Recording, name: str, array: np.ndarray) -> Rows:
    """[tokens, heads, size] as f32 rows. Narrower types travel as they are, and widen on the device."""
    place, format = upload(recording, name, array), FORMATS[_INPUT_FORMATS[array.dtype.name]]
    n_tokens, n_heads, size = array.shape
    if format != F32:
        narrow, place = place, Scratch(f"wide {name}", 4 * array.size)
        layouts = Strided.dense(narrow, format, n_heads, size), Strided.dense(place, F32, n_heads, size)
        convert(recording, *layouts, (n_tokens, n_heads, size))
    return Rows(place.at(0), n_tokens, n_heads * size, n_heads * size)
