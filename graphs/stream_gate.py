"""The gate of n-gram embeddings, through which each residual stream takes more or less of one value."""

from functools import cache

from graphs.norm import Norm
from graphs.rows import Rows
from sycl_backend import CommandGraph, Kernel, read_cl


@cache
def _kernel() -> Kernel:
    return Kernel("stream_gate", read_cl(__file__, "stream_gate"))


def stream_gate(graph: CommandGraph, keys: Rows, streams: Rows, value: Rows, key_norm: Norm, stream_norm: Norm) -> Rows:
    """Replace each key with `value`, weighted by how well the key matches its stream. Return `keys`.

    `keys` and `streams` are [tokens, streams * size], and `value` is [tokens, size]. Each stream has its own weights.
    """
    assert value.width % 16 == 0
    assert key_norm.epsilon == stream_norm.epsilon
    n_streams = keys.width // value.width
    graph.launch(
        _kernel(),
        keys.count * n_streams * graph.facts.hardware.threads_per_row,
        grain=4,
        keys=keys.place,
        key_stride=keys.stride,
        streams=streams.place,
        stream_stride=streams.stride,
        value=value.place,
        value_stride=value.stride,
        key_weights=key_norm.weight,
        stream_weights=stream_norm.weight,
        size=value.width,
        n_streams=n_streams,
        epsilon=key_norm.epsilon,
    )
    return keys
