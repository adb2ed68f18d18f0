"""The work of the kernels that DFlash2 adds: its convolution and its selector."""

from bench.budget.work import AtMost, Call, Work

_VECTOR_BYTES = 64


def _convolve_block(call: Call) -> Work:
    n_taps = call.constant("N_TAPS")
    return Work(AtMost(n_taps), nbytes=4 * n_taps * call["width"], activations=2 * _VECTOR_BYTES * call.tasks)


def _list_candidates(call: Call) -> Work:
    return Work(activations=16 * call.tasks)


def _score_candidates(call: Call) -> Work:
    n_candidates = call.tasks / call["k"]
    return Work(AtMost(call["rank"] / 16), activations=8 * n_candidates * call["rank"] + 4 * call.tasks)


def _walk_candidates(call: Call) -> Work:
    return Work(AtMost(call["n_guesses"], call["k"]), activations=4 * call.tasks * call["n_guesses"] * call["k"])


KERNELS = {
    "convolve_block": _convolve_block,
    "list_candidates": _list_candidates,
    "score_candidates": _score_candidates,
    "walk_candidates": _walk_candidates,
}
