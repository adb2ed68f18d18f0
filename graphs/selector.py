"""DFlash2's selector. It picks one of a few candidates for each position of a block, given the one picked before it.

It works on the results of `sampling.top_k`, and replaces their predicted tokens. selector.cl has the scores' formula.
"""

from functools import cache
from typing import NamedTuple

from graphs.rows import Rows
from graphs.sampling import PICK_TYPE
from sycl_backend import CommandGraph, Kernel, Place, Scratch, read_cl

_WORD_BYTES = 4


class BlockCandidates(NamedTuple):
    """The `k` candidates of each of `n_rows` positions. Each block has `n_guesses` consecutive ones of those."""

    results: Place  # This has a `sampling.result_type(k)` for each position.
    n_rows: int
    k: int
    n_guesses: int


@cache
def _kernel(name: str) -> Kernel:
    return Kernel(name, read_cl(__file__, "selector"))


def list_candidates(
    graph: CommandGraph, candidates: BlockCandidates, anchors: Place, anchor_stride: int
) -> tuple[Scratch, Scratch]:
    """Return the tokens that may come before each position, and those that may stand at it, as int32 [n_rows][k].

    The token before a block is its int32 in `anchors`. Those lie `anchor_stride` apart.
    """
    results, n_rows, k, n_guesses = candidates
    predecessors = Scratch("candidate tokens", _WORD_BYTES * n_rows * k)
    successors = Scratch("candidate tokens", _WORD_BYTES * n_rows * k)
    graph.launch(
        _kernel("list_candidates"),
        n_rows * k,
        grain=256,
        results=results,
        k=k,
        n_guesses=n_guesses,
        anchors=anchors,
        anchor_stride=anchor_stride,
        predecessors=predecessors,
        successors=successors,
    )
    return predecessors, successors


def select(
    graph: CommandGraph,
    candidates: BlockCandidates,
    gates: Rows,
    predecessors: Rows,
    successors: Rows,
    picks: Place,
    tokens: Place,
) -> None:
    """Pick each position's token. It becomes the result's `predicted`, and goes to its pick's slot of `tokens`.

    `gates` is [n_rows][rank]. The other two are [n_rows * k][rank], the rows for the lists of `list_candidates`.
    """
    results, n_rows, k, n_guesses = candidates
    assert predecessors.stride == successors.stride
    scores = Scratch("candidate scores", _WORD_BYTES * n_rows * k * k)
    graph.launch(
        _kernel("score_candidates"),
        n_rows * k * k,
        grain=64,
        results=results,
        k=k,
        rank=gates.width,
        gates=gates.place,
        gate_stride=gates.stride,
        predecessors=predecessors.place,
        successors=successors.place,
        stride=successors.stride,
        scores=scores,
    )
    graph.launch(
        _kernel("walk_candidates"),
        n_rows // n_guesses,
        results=results,
        k=k,
        n_guesses=n_guesses,
        scores=scores,
        slots=picks.at(PICK_TYPE.itemsize - _WORD_BYTES),  # The slot is a pick's last field.
        slot_stride=PICK_TYPE.itemsize // _WORD_BYTES,
        tokens=tokens,
    )
