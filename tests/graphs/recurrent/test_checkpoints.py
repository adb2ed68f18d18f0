"""The bookkeeping of recurrent states, against slots that hold each state's whole history."""

import random

import pytest

from graphs.recurrent import Checkpoints


@pytest.mark.parametrize("seed", range(20))
def test_every_move_reads_its_own_sequences_state(seed):
    draw, book, slots, histories = random.Random(seed), Checkpoints(6), {-1: ()}, dict.fromkeys(range(3), ())
    for step in range(300):
        seq, other = draw.sample(range(3), 2)
        if (action := draw.random()) < 0.15:
            kept = book.resumable_length(seq, draw.randint(0, len(histories[seq])))
            book.truncate(seq, kept)
            histories[seq] = histories[seq][:kept]
        elif action < 0.3:
            book.fork(seq, other)
            histories[other] = histories[seq]
        else:
            counts = {seq: draw.choice([1, 1, 9]) for seq in draw.sample(range(3), draw.randint(1, 3))}
            moves = book.append(counts)
            for (seq, count), move in zip(counts.items(), moves, strict=True):
                assert slots[move.source] == histories[seq] and 0 <= move.target < 6
                assert all(move.target not in (rest.source, rest.target) for rest in moves if rest is not move)
                slots[move.target] = histories[seq] = histories[seq] + ((step, seq),) * count


def test_checkpoints_thin_out_with_age():
    book = Checkpoints(5)
    for count in [512] * 16 + [1] * 1000:
        book.append({0: count})
    end = 16 * 512 + 1000
    for back in (10, 100, 1000, 3000):
        assert end - book.resumable_length(0, end - back) <= 4 * back + 512
