"""Scores a batch's output rows: it finds the log probability that each gives to a known next token.

The logits of a whole batch would take hundreds of MiB. They stay in the device's logits buffer, a few rows at a time,
and only the scores are kept. A GPU finds each row's top-k and log-sum-exp itself, so that no row crosses to the host.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from graphs import sampling
from graphs.rows import Rows
from sycl_backend import CommandGraph
from syclama.logits import Candidates, Logits
from syclama.runtime.pending import PendingLogits
from syclama.runtime.runner import DeviceRunner
from syclama.sampling import Logprobs, log_probabilities


class Target(NamedTuple):
    """What is asked of one row."""

    token: int
    n_top: int  # This many likeliest tokens are scored too.


def score_rows(runner: DeviceRunner, requests: Sequence[Target | np.ndarray], on_device: bool) -> Iterator[Logprobs]:
    """Run the output layer for the latest batch's first output rows, and yield the scores of those with a `Target`.

    A row that has an array, [n_vocab], fills it with its logits. Scores come from raw logits, with no token suppressed.
    """
    buffers = runner.memory_plan.graph_builder.buffers
    for first in range(0, len(requests), buffers.n_logit_rows):
        chunk = requests[first : first + buffers.n_logit_rows]
        logits = buffers.logits.part(0, len(chunk))
        runner.run_output_layer(first, len(chunk))
        candidates = _top_k(runner, logits) if on_device else None
        for index, request in enumerate(chunk):
            if not isinstance(request, Target):
                runner.device.read_into(request, logits.part(index, 1).place)
                continue
            row: Logits
            if candidates and request.n_top <= len(candidates[index].tokens):
                row = _with_token(runner, logits.part(index, 1), candidates[index], request.token)
            else:
                row = _read_row(runner, logits, index)
            yield log_probabilities(row, request.token, request.n_top)


def _read_row(runner: DeviceRunner, logits: Rows, index: int) -> np.ndarray:
    return runner.device.read(logits.part(index, 1).place, logits.width)


def _top_k(runner: DeviceRunner, logits: Rows) -> list[Candidates]:
    buffers = runner.memory_plan.graph_builder.buffers
    k = min(sampling.MAX_CANDIDATES, logits.width)

    def build() -> CommandGraph:
        graph = CommandGraph(runner.memory_plan.facts)
        sampling.top_k(graph, logits, k, buffers.picks, buffers.candidates, buffers.predicted_tokens)
        return graph

    # No step runs ahead of a batch that is scored, so nothing reads the slots of the predicted tokens.
    picks = sampling.pack_picks([sampling.Pick()] * logits.count, range(logits.count))
    runner.device.queue_write(buffers.picks, picks)
    runner.run_graph(("raw top-k", logits.count), build)
    transfer = runner.device.queue_read(buffers.candidates, logits.count * sampling.result_type(k).itemsize)
    return PendingLogits([transfer], k, logits.width, partial(_read_row, runner, logits)).wait()


def _with_token(runner: DeviceRunner, row: Rows, candidates: Candidates, token: int) -> Candidates:
    """Add `token` to the row's candidates if they lack it, which takes reading its one logit."""
    if token in candidates.tokens:
        return candidates
    logit = runner.device.read(row.columns(token, 1).place, 1)
    return replace(candidates, tokens=np.append(candidates.tokens, token), logits=np.append(candidates.logits, logit))
