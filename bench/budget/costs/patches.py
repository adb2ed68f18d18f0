"""The work of the kernels that give an image encoder's patches their pixels and their positions."""

from bench.budget.work import AtMost, Call, Work


def _patch_pixels(call: Call) -> Work:
    return Work(nbytes=3 * call.tasks, activations=12 * call.tasks)


def _add_table_rows(call: Call) -> Work:
    return Work(AtMost(call["n_terms"]), 64 * call["n_terms"] * call.tasks, activations=2 * 64 * call.tasks)


def _patch_rope_table(call: Call) -> Work:
    # The loops are those that reduce a very large angle.
    return Work(AtMost(4), activations=16 * call.tasks)


KERNELS = {"patch_pixels": _patch_pixels, "add_table_rows": _add_table_rows, "patch_rope_table": _patch_rope_table}
