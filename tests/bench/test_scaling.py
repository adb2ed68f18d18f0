"""Tests of `bench.scaling`, which estimates the speed-up on more cores than this machine has."""

import re

import pytest

from bench import scaling


@pytest.mark.parametrize(
    ("n_awaited", "speeds", "time"),
    [([0, 0, 0, 0], [1] * 4, 6), ([0, 1, 2, 3], [1] * 4, 24), ([0, 0, 0, 3], [1] * 4, 12), ([0] * 4, [1, 0.4], 18)],
)
def test_tickets_wait_for_those_before_them_and_for_a_free_worker(n_awaited, speeds, time):
    assert scaling.finishing_time(n_awaited, [6] * 4, speeds) == time


def test_a_speed_up_lies_between_one_and_the_cores(capsys):
    assert scaling.main(["-m", "synthetic:smollm2-135m:q8_0:1", "--cores", "4"]) == 0
    printed = capsys.readouterr().out
    speed_ups = [float(figure) for figure in re.findall(r"([\d.]+)x", printed)]
    assert "not measured" in printed and len(speed_ups) == 8
    # Each line has a figure for four equal cores, and one for two fast and two half-speed cores. At worst, one of the
    # slowest cores does all the work.
    assert all(1 <= equal <= 4 for equal in speed_ups[::2])
    assert all(0.5 <= mixed <= 3 for mixed in speed_ups[1::2])
    assert max(speed_ups) > 1
