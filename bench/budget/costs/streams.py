"""The work of the kernels on a residual of several streams."""

from bench.budget.work import AtMost, Call, Work
from sycl_backend import ceil_div

_VECTOR_BYTES = 64


def _mix_streams(call: Call) -> Work:
    n_streams = call["n_streams"]
    n_vectors = n_streams * (2 if call.constant("HAS_GATES") else 1) + 1
    return Work(AtMost(n_streams), activations=n_vectors * _VECTOR_BYTES * call.tasks)


def _add_to_streams(call: Call) -> Work:
    n_values = call.tasks / call.lanes * call["size"]
    # The streams are read and written, and share one update.
    n_arrays = 2 + 1 / call["n_streams"] + (1 if call.constant("NORMALIZE") else 0)
    return Work(AtMost(ceil_div(call["size"], 16 * call.lanes)), activations=4 * n_arrays * n_values)


KERNELS = {"mix_streams": _mix_streams, "add_to_streams": _add_to_streams}
