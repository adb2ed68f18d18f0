"""Runs a model on two simulated cards, inside a dry run."""

import logging
from unittest import mock

import syclama
from sycl_backend import default_backend
from syclama.runtime.transfers import Transfers


def allocations(path, options, n_tokens):
    """Generate after a prompt. Return the notices, the crossings between cards, and each card's allocated bytes."""
    cards = [default_backend().open(label) for label in ("SYCL1", "SYCL0")]
    with mock.patch.object(logging.getLogger("syclama"), "warning") as warning:
        llm = syclama.LLM(path, **options, n_parallel=1)
    loaded = [card.allocated_bytes for card in cards]
    sent = []
    send = Transfers.send

    def recording_send(transfers, graph, name, rows):
        sent.append(int(rows.count))
        send(transfers, graph, name, rows)

    with mock.patch.object(Transfers, "send", recording_send):
        llm.complete([1] * n_tokens, max_tokens=3, ignore_eos=True)
    return {
        "notices": [call.args[1] for call in warning.call_args_list],
        "rows of graphs": sent,
        "loaded": loaded,
        "ran": [card.allocated_bytes for card in cards],
    }
