"""The work of the kernels that Gemma's image encoders add: pooling and clamping."""

from bench.budget.work import AtMost, Call, Work

_VECTOR_BYTES = 64


def _average_pool(call: Call) -> Work:
    n_patches = call["n_patches"]
    return Work(AtMost(n_patches), activations=(n_patches + 1) * _VECTOR_BYTES * call.tasks)


def _clamp_rows(call: Call) -> Work:
    return Work(activations=2 * _VECTOR_BYTES * call.tasks)


KERNELS = {"average_pool": _average_pool, "clamp_rows": _clamp_rows}
