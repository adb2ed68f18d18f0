"""The work of the kernels that rearrange weights which were streamed from host memory."""

from bench.budget.work import Call, Work
from sycl_backend import ceil_div


def _interleave(call: Call) -> Work:
    n_blocks = 8 * call.tasks / ceil_div(call["block_bytes"], 4)
    return Work(activations=2 * n_blocks * call["block_bytes"])


def _repack(call: Call) -> Work:
    return Work(activations=2 * call["n_rows"] * call["n_blocks"] * call["block_bytes"])


KERNELS = {"interleave": _interleave, "repack": _repack}
