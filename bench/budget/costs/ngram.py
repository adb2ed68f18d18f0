"""The work of n-gram embeddings: the hash, the rows that the host fetches, the gate and the convolution."""

from collections.abc import Iterator

from bench.budget.cards import HOST_WAIT_SECONDS
from bench.budget.work import AtMost, Call, Context, Timed, Work
from graphs.fetched_rows import FETCH_STEP
from sycl_backend import HostStep, ceil_div

_VECTOR_BYTES = 64


def _n_past_rows(call: Call) -> int:
    return (call.constant("TAPS") - 1) * call.constant("NGRAM_SIZE")


def _hash(call: Call) -> Work:
    n_heads = (call.constant("NGRAM_SIZE") - 1) * call.constant("HEADS_PER_NGRAM")
    # The one loop looks for the token's sequence.
    return Work(AtMost(call.context.batch.n_sequences), activations=4 * call.tasks * (1 + n_heads))


def _save_tokens(call: Call) -> Work:
    return Work(nbytes=_VECTOR_BYTES * call.tasks)


def _convolve(call: Call) -> Work:
    n_sequences = call.context.batch.n_sequences
    taps = call.constant("TAPS")
    weight_and_state_rows = taps + n_sequences * (taps - 1)
    nbytes = 4 * call.constant("CHANNELS") * weight_and_state_rows
    return Work(AtMost(n_sequences), nbytes, activations=2 * _VECTOR_BYTES * call.tasks)


def _save_inputs(call: Call) -> Work:
    return Work(AtMost(max(_n_past_rows(call), 1)), 2 * _VECTOR_BYTES * call.tasks * _n_past_rows(call))


def _dequantize(call: Call) -> Work:
    n_tokens = 16 * call.tasks // call["stride"]
    return Work(nbytes=n_tokens * call["token_bytes"], activations=_VECTOR_BYTES * call.tasks)


def _gate(call: Call) -> Work:
    n_values = call.tasks / call.lanes * call["size"]
    n_arrays = 3 + 1 / call["n_streams"]
    return Work(AtMost(ceil_div(call["size"], 16 * call.lanes)), activations=4 * n_arrays * n_values)


def _fetch(step: HostStep, context: Context) -> Iterator[Timed]:
    """The card waits for the host twice. The host's own time depends on its disk, and is not modelled."""
    yield Timed("waiting for n-gram rows", 2 * HOST_WAIT_SECONDS)


KERNELS = {
    "ngram_hash": _hash,
    "ngram_save_tokens": _save_tokens,
    "ngram_convolve": _convolve,
    "ngram_save_inputs": _save_inputs,
    "dequantize_fetched": _dequantize,
    "stream_gate": _gate,
}
HOST_STEPS = {FETCH_STEP: _fetch}
