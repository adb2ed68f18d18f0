"""Keeps several cards busy with one long prompt. A card starts the next part of a batch while the next card works.

Each part has a thread, which takes it from card to card. Threads are needed because the host waits inside a card's
graph, for each call of oneDNN's attention and for the residual stream at its end.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from threading import Event
from typing import NamedTuple

import numpy as np

from syclama.runtime.batch import Input
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.prompt import spans_between
from syclama.runtime.two_way import TwoWaySpans

# Each part reads all weights again, so a smaller one would lose more than the overlap gains.
PART_ROWS = 512
_MOE_FACTOR = 2  # An expert gets only a few of a part's rows.


class Part(NamedTuple):
    """A batch, or consecutive rows of one, and the rows of the whole batch's results that it fills."""

    batch: Sequence[Input]
    logit_rows: range
    hidden_only_rows: range

    @property
    def n_outputs(self) -> int:
        return len(self.logit_rows) + len(self.hidden_only_rows)


def whole(batch: Sequence[Input]) -> Part:
    n_logits = sum(each.n_logits for each in batch)
    n_hidden_only = sum(each.n_hidden_only for each in batch)
    return Part(batch, range(n_logits), range(n_logits, n_logits + n_hidden_only))


def parts_of(batch: Sequence[Input], memory_plan: MemoryPlan) -> list[Part]:
    """Divide a lone sequence's long batch, if several cards can then work at once."""
    network = memory_plan.network
    part_rows = PART_ROWS * (_MOE_FACTOR if network.experts else 1)
    rows, *others = batch
    n_rows = len(rows.tokens)
    # Weights in host memory would cross to a card once for each part. An encoder needs a whole text at once.
    can_overlap = memory_plan.earlier_cards and not memory_plan.host_multiplies and not network.is_encoder
    if not can_overlap or others or n_rows < 2 * part_rows:
        return [whole(batch)]
    first_logit = n_rows - rows.n_logits
    first_hidden_only = first_logit - rows.n_hidden_only
    parts = []
    two_way = TwoWaySpans(rows.spans)
    cuts = {two_way.round_up(cut) for cut in range(0, n_rows, part_rows)}
    for start, end in pairwise(sorted({*cuts, n_rows})):
        logit_rows = range(rows.n_logits)[max(start - first_logit, 0) : max(end - first_logit, 0)]
        hidden_only_rows = range(rows.n_logits, rows.n_logits + rows.n_hidden_only)
        hidden_only_rows = hidden_only_rows[max(start - first_hidden_only, 0) : max(end - first_hidden_only, 0)]
        part_input = Input(
            rows.tokens[start:end],
            rows.positions[start:end],
            len(logit_rows),
            rows.seq_id,
            len(hidden_only_rows),
            spans_between(rows.spans, start, end),
        )
        parts.append(Part([part_input], logit_rows, hidden_only_rows))
    return parts


def read_part(
    read: Callable[[np.ndarray | None, np.ndarray | None], None],
    logits: np.ndarray | None,
    hidden: np.ndarray | None,
    part: Part,
) -> None:
    """Have `read` fill the part's rows of a batch's `logits` and `hidden`. Those may lack their last rows."""
    if logits is not None:
        logits = logits[part.logit_rows.start : part.logit_rows.stop]
    if hidden is None:
        read(logits, None)
        return
    rows = [row for row in (*part.logit_rows, *part.hidden_only_rows) if row < len(hidden)]
    if len(rows) == len(hidden):
        read(logits, hidden)
        return
    states = np.empty((len(rows), hidden.shape[1]), np.float32)
    read(logits, states)
    hidden[rows] = states


def run_overlapped(n_parts: int, n_stages: int, run: Callable[[int, int], None]) -> None:
    """Call `run(part, stage)` for all. A part passes the stages in order, and a stage takes the parts in order.

    After an error or an interrupt no further call starts, and none is still running when that is raised.
    """
    if n_parts == 1:
        for stage in range(n_stages):
            run(0, stage)
        return
    has_left = [[Event() for _ in range(n_stages)] for _ in range(n_parts)]
    stopped = Event()

    def run_part(part: int) -> None:
        try:
            for stage in range(n_stages):
                if part:
                    has_left[part - 1][stage].wait()
                if stopped.is_set():
                    return
                run(part, stage)
                has_left[part][stage].set()
        except BaseException:
            stopped.set()
            raise
        finally:
            for event in has_left[part]:
                event.set()

    with ThreadPoolExecutor(n_stages, "syclama-card") as threads:
        try:
            for future in [threads.submit(run_part, part) for part in range(n_parts)]:
                future.result()
        finally:
            stopped.set()
