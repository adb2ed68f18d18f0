"""Tests the allocation of recurrent states to slots. In place of a state, a slot holds all the tokens that made it."""

import random

import pytest

from graphs.recurrent import Checkpoints

N_SLOTS = 6
SEQUENCES = range(3)


@pytest.mark.parametrize("seed", range(20))
def test_every_update_reads_the_state_of_its_own_sequence(seed):
    rng = random.Random(seed)
    checkpoints = Checkpoints(N_SLOTS)
    slots = {-1: ()}
    histories = dict.fromkeys(SEQUENCES, ())
    for step in range(300):
        seq, other = rng.sample(SEQUENCES, 2)
        action = rng.random()
        if action < 0.15:
            kept = checkpoints.resumable_length(seq, rng.randint(0, len(histories[seq])))
            checkpoints.truncate(seq, kept)
            histories[seq] = histories[seq][:kept]
        elif action < 0.3:
            checkpoints.fork(seq, other)
            histories[other] = histories[seq]
        else:
            counts = {seq: rng.choice([1, 1, 9]) for seq in rng.sample(SEQUENCES, rng.randint(1, 3))}
            updates = checkpoints.append(counts)
            for (seq, count), update in zip(counts.items(), updates, strict=True):
                assert slots[update.source] == histories[seq]
                assert 0 <= update.target < N_SLOTS
                assert all(update.target not in (rest.source, rest.target) for rest in updates if rest is not update)
                histories[seq] += ((step, seq),) * count
                slots[update.target] = histories[seq]


def test_checkpoints_thin_out_with_age():
    checkpoints = Checkpoints(5)
    for count in [512] * 16 + [1] * 1000:
        checkpoints.append({0: count})
    end = 16 * 512 + 1000
    for back in (10, 100, 1000, 3000):
        assert end - checkpoints.resumable_length(0, end - back) <= 4 * back + 512
