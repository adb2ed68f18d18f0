"""Checks the arguments of `KVCache` and `attention` on the host. An `Error` names the argument at fault."""

import math
from collections.abc import Hashable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sycl_backend import Error, ceil_div
from syclama.checks import whole_number
from syclama.kv.arrays import CallerArray, is_dlpack_array, wrap_array

# The argument `seq` is one sequence's name, or a mapping from names to their numbers of rows.
Sequences = Hashable | Mapping[Any, int]

# The device reads these types of Q, K and V, by the formats with these names.
INPUT_FORMATS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_MAX_SCALAR = 1e30
_MAX_BIAS_VALUES = 1 << 30
_MAX_BLOCK_SIZE = 1 << 24


class VisibleBias(NamedTuple):
    """The part of one sequence's attention bias that its queries see."""

    values: np.ndarray  # This is [heads or 1][queries][keys].
    first_key: int


class ChosenBlocks(NamedTuple):
    """The blocks of keys that each query sees."""

    table: np.ndarray  # This is int32 [queries][1 or more]. Each row has distinct blocks, and then any number of -1.
    block_size: int


def checked_heads(name: str, array: Any, n_heads: int | None, size: int) -> CallerArray:
    """Wrap `array`, which must be [tokens, n_heads, size]. With `n_heads` None, any number of heads will do."""
    wrapped = wrap_array(name, array)
    if wrapped.dtype not in INPUT_FORMATS:
        raise Error(f"{name} has type {wrapped.dtype}, and must be {', '.join(INPUT_FORMATS)}")
    shape = wrapped.shape
    if len(shape) != 3 or shape[2] != size or n_heads not in (None, shape[1]):
        raise Error(f"{name} has shape {shape}, and this cache needs (tokens, {n_heads or 'heads'}, {size})")
    return wrapped


def sequence_name(seq: Any) -> Hashable:
    if not isinstance(seq, Hashable):
        raise Error(f"a sequence is named by a number or a string, not by {seq!r}")
    return seq


def row_counts(seq: Any, n_rows: int) -> dict[Hashable, int]:
    """Return each sequence's number of rows, which must add up to `n_rows`."""
    if not isinstance(seq, Mapping):
        return {sequence_name(seq): n_rows}
    counts = {name: whole_number(f"the row count of sequence {name!r}", count, 0) for name, count in seq.items()}
    if sum(counts.values()) != n_rows:
        raise Error(f"seq lists {sum(counts.values())} rows, {counts}, and the arrays have {n_rows}")
    return counts


def finite_number(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not math.isfinite(value) or abs(float(value)) > _MAX_SCALAR:
        raise Error(f"{name} must be a finite number, not {value!r}")
    return float(value)


def per_head_values(name: str, values: ArrayLike, n_heads: int, allow_minus_infinity: bool = False) -> np.ndarray:
    """Return `values`, which has a number for each head, as float32."""
    array = _real_array(name, values)
    if array.shape not in ((n_heads,), (1, n_heads, 1, 1)):
        raise Error(f"{name} has shape {array.shape}, and {n_heads} heads need ({n_heads},) or (1, {n_heads}, 1, 1)")
    if np.isnan(array).any():
        raise Error(f"{name} holds NaN")
    with np.errstate(over="ignore"):
        floats = array.astype(np.float32)
    refused = np.isposinf(floats) if allow_minus_infinity else np.isinf(floats)
    if refused.any():
        raise Error(f"{name} holds infinity")
    return floats


def visible_biases(
    bias: Any, seq: Sequences, n_heads: int, counts: Mapping[Hashable, int], keys: Mapping[Hashable, range]
) -> list[VisibleBias]:
    """Cut each sequence's bias down to the `keys` that it sees. A sequence with no rows in `counts` is left out.

    `bias` is one array if `seq` names one sequence, and a list of arrays if `seq` is a mapping.
    """
    arrays = bias if isinstance(seq, Mapping) else [bias]
    if not isinstance(arrays, list | tuple) or len(arrays) != len(counts):
        raise Error(f"seq names {len(counts)} sequences, so bias must be a list of {len(counts)} arrays")
    biases = [
        _visible_bias(array, n_heads, n_rows, keys[name])
        for (name, n_rows), array in zip(counts.items(), arrays, strict=True)
        if n_rows
    ]
    total = sum(each.values.size for each in biases)
    if total >= _MAX_BIAS_VALUES:
        raise Error(
            f"the visible part of bias has {total} values, and the limit is {_MAX_BIAS_VALUES}; pass fewer queries"
        )
    return biases


def _visible_bias(bias: ArrayLike, n_heads: int, n_rows: int, keys: range) -> VisibleBias:
    array = _real_array("bias", bias)
    if array.ndim != 3 or array.shape[0] not in (1, n_heads) or array.shape[1] != n_rows:
        raise Error(f"bias has shape {array.shape}, and must be ({n_heads} or 1, {n_rows}, {keys.stop} or more)")
    if array.shape[2] < keys.stop:
        raise Error(
            f"bias covers {array.shape[2]} key positions, and the sequence has {keys.stop}, counting evicted ones"
        )
    return VisibleBias(array[:, :, keys.start : keys.stop], keys.start)


def two_way_spans(two_way: Any, seq: Sequences, lengths: Mapping[Hashable, int]) -> dict[Hashable, range]:
    """Return the two-way span of each sequence that has one. `lengths` has the sequences with any queries.

    `two_way` is one range if `seq` names one sequence, and a mapping from names to ranges if `seq` is a mapping.
    """
    if two_way is None:
        return {}
    spans = two_way if isinstance(seq, Mapping) else {seq: two_way}
    if not isinstance(spans, Mapping):
        raise Error("seq names several sequences, so two_way must map their names to ranges")
    for name, span in spans.items():
        if name not in lengths:
            raise Error(f"two_way names sequence {name!r}, which has no queries")
        if not isinstance(span, range) or span.step != 1 or not 0 <= span.start <= span.stop <= lengths[name]:
            raise Error(f"two_way must be a range within the {lengths[name]} positions of {name!r}, not {span!r}")
    return dict(spans)


def chosen_blocks(
    blocks: Any, block_size: Any, counts: Mapping[Hashable, int], lengths: Mapping[Hashable, int]
) -> ChosenBlocks | None:
    """Check each query's block numbers, sort them, and drop repeats. `counts` has the sequences with any queries."""
    if blocks is None and block_size is None:
        return None
    if blocks is None or block_size is None:
        raise Error("blocks and block_size go together: give both, or neither for attention over all keys")
    size = whole_number("block_size", block_size, 1, _MAX_BLOCK_SIZE)
    array = _real_array("blocks", blocks)
    n_rows = sum(counts.values())
    if array.ndim != 2 or len(array) != n_rows:
        raise Error(f"blocks has shape {array.shape}, and must be ({n_rows}, blocks): a row for each query")
    if not array.size:
        return ChosenBlocks(np.full((n_rows, 1), -1, np.int32), size)
    if array.dtype.kind not in "iu":
        raise Error(f"blocks has type {array.dtype}, and must hold integers")

    for name, rows in zip(counts, np.split(array, np.cumsum(list(counts.values()))[:-1]), strict=True):
        n_blocks = ceil_div(lengths[name], size)
        for number in (int(rows.min()), int(rows.max())):
            if not -1 <= number < n_blocks:
                raise Error(
                    f"blocks holds {number}, and the {lengths[name]} positions of sequence {name!r} make blocks 0 to "
                    f"{n_blocks - 1} of {size}; use -1 for none"
                )
    # Without a sign, -1 sorts last.
    table = array.astype(np.int32, order="C")
    table.view(np.uint32).sort()
    table[:, 1:][table[:, 1:] == table[:, :-1]] = -1
    table.view(np.uint32).sort()
    return ChosenBlocks(table, size)


def _real_array(name: str, values: Any) -> np.ndarray:
    """Return `values` as a NumPy array of real numbers, of any type and shape."""
    try:
        array = wrap_array(name, values).to_numpy() if is_dlpack_array(values) else np.asarray(values)
    except (TypeError, ValueError) as error:
        raise Error(f"{name} is not an array: {error}") from None
    if array.dtype.kind not in "fiu" and array.dtype.name not in INPUT_FORMATS:
        raise Error(f"{name} has type {array.dtype}, and must hold real numbers")
    return array
