"""The work of the kernels that Gemma's image encoders add: pooling, position embeddings and clamping."""

from bench.budget.work import AtMost, Call, Work

_VECTOR_BYTES = 64


def _average_pool(call: Call) -> Work:
    n_patches = call["size"] ** 2
    return Work(AtMost(n_patches), activations=(n_patches + 1) * _VECTOR_BYTES * call.tasks)


def _add_axis_positions(call: Call) -> Work:
    table_bytes = 4 * call["width"] * (call["n_rows"] + call["n_columns"])
    return Work(nbytes=table_bytes, activations=2 * _VECTOR_BYTES * call.tasks)


def _clamp_rows(call: Call) -> Work:
    return Work(activations=2 * _VECTOR_BYTES * call.tasks)


KERNELS = {"average_pool": _average_pool, "add_axis_positions": _add_axis_positions, "clamp_rows": _clamp_rows}
