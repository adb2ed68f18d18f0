"""The order in which the parts of a batch pass the cards."""

from threading import Barrier

import pytest

from syclama.runtime.pipeline import run_overlapped


def test_a_card_starts_the_next_part_while_the_next_card_works():
    both_at_work = Barrier(2, timeout=30)
    calls = []

    def run(part, stage):
        if (part, stage) not in ((0, 0), (3, 1)):  # Only the very first and the very last call have no company.
            both_at_work.wait()
        calls.append((part, stage))

    run_overlapped(4, 2, run)
    for stage in range(2):
        assert [call for call in calls if call[1] == stage] == [(part, stage) for part in range(4)]
    assert all(calls.index((part, 0)) < calls.index((part, 1)) for part in range(4))


def test_no_part_passes_a_stage_at_which_an_earlier_one_failed():
    calls = []

    def run(part, stage):
        if (part, stage) == (1, 1):
            raise ValueError("the card is lost")
        calls.append((part, stage))

    with pytest.raises(ValueError, match="the card is lost"):
        run_overlapped(5, 3, run)
    assert (1, 0) in calls and not [(part, stage) for part, stage in calls if part and stage]
