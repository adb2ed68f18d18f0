"""`OpenBlocks`, with a NumPy model of the kernel in which a raw key is the list of its tokens."""

import numpy as np
import pytest

from graphs.cache.open_blocks import OpenBlocks
from graphs.recurrent import Checkpoints

BLOCK = 4
N_SEQUENCES = 3
N_CACHED = 4
N_RECENT = 5


def new_checkpoints():
    return Checkpoints(2 * N_SEQUENCES + N_CACHED, N_SEQUENCES * N_RECENT)


def run_batch(table, slots, texts, new_tokens, is_undoable):
    """Do what the kernel does, and check that each finished block has the right tokens."""
    tokens = [token for each in new_tokens.values() for token in each]
    rows = table.append({seq: len(each) for seq, each in new_tokens.items()}, len(tokens) + 1, is_undoable)
    sources = {source for n_summed, source, _ in rows if n_summed}
    targets = [target for n_summed, _, target in rows if n_summed and target >= 0]
    assert len(set(targets) - sources) == len(targets)
    assert not rows[-1].any()
    row = 0
    for seq, each in new_tokens.items():
        for token in each:
            texts[seq].append(token)
            n_summed, source, target = rows[row]
            row += 1
            block = slots.get(source, []) + tokens[row - n_summed : row]
            if len(texts[seq]) % BLOCK == 0:
                assert (block, target) == (texts[seq][-BLOCK:], -1)
            elif n_summed:
                slots[target] = block


@pytest.mark.parametrize("seed", range(3))
def test_a_sequence_continues_from_all_that_a_recurrent_state_or_a_draft_needs(seed):
    rng = np.random.default_rng(seed)
    recurrent = new_checkpoints()
    table = OpenBlocks(BLOCK, new_checkpoints(), N_SEQUENCES, N_RECENT)
    texts = {seq: [] for seq in range(N_SEQUENCES + N_CACHED)}
    slots = {}
    n_inside_blocks = 0
    for _ in range(400):
        running = rng.permutation(N_SEQUENCES)[: rng.integers(1, N_SEQUENCES + 1)].tolist()
        counts = {seq: int(rng.choice([1, 1, 2, N_RECENT, 18, 23])) for seq in running}
        is_undoable = bool(rng.integers(2))
        recurrent.append(counts, is_undoable=is_undoable)
        run_batch(table, slots, texts, {seq: rng.random(count).tolist() for seq, count in counts.items()}, is_undoable)

        seq = running[0]
        if rng.random() < 0.3:  # A finished sequence is kept, or a kept one is continued.
            source, seq = rng.permutation([seq, rng.integers(N_SEQUENCES, len(texts))]).tolist()
            for each in (recurrent, table):
                each.free(seq)
                each.fork(source, seq)
            texts[seq] = list(texts[source])
        length = recurrent.resumable_length(seq, max(len(texts[seq]) - int(rng.choice([0, 1, 3, 4, 30])), 0))
        assert table.resumable_length(seq, length) == length
        n_inside_blocks += length < len(texts[seq]) and length % BLOCK != 0
        recurrent.truncate(seq, length)
        table.truncate(seq, length)
        del texts[seq][length:]
    assert n_inside_blocks > 50


def test_a_draft_head_takes_back_guesses_from_several_batches():
    table = OpenBlocks(BLOCK, new_checkpoints(), N_SEQUENCES, N_RECENT)
    texts = {seq: [] for seq in range(N_SEQUENCES)}
    slots = {}
    for step in range(60):
        run_batch(table, slots, texts, {seq: [step] * (1 + (step + seq) % 7) for seq in texts}, False)
        lengths = {seq: len(text) - 1 for seq, text in texts.items()}
        for guess in range(N_RECENT - 2):
            run_batch(table, slots, texts, {seq: [-guess] for seq in texts if seq >= guess}, False)
        for seq, length in lengths.items():
            assert table.resumable_length(seq, length) == length
            table.truncate(seq, length)
            del texts[seq][length:]


def test_any_other_length_is_rounded_down_to_a_block():
    table = OpenBlocks(BLOCK, new_checkpoints(), N_SEQUENCES, N_RECENT)
    table.append({0: 50}, 50)
    assert [table.resumable_length(0, length) for length in (3, 23, 24, 45, 46)] == [0, 20, 24, 44, 46]
