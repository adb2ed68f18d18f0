"""Tests the table that hands out FP16 pages for exact ends, which are a sequence's first and last positions.

A model of the device stands in for the pools. It stores a unique number for each token in place of K and V.
"""

import random
from collections import Counter, defaultdict
from functools import partial
from itertools import count

import pytest

from graphs.cache import ExactEnds, ExactEndsTable

PAGE = 16
N_RUNNING = 3
N_ROWS = 40


class FakePools:
    """A row of a quantized page is a token's number. A row of an FP16 page also says whether it was dequantized."""

    def __init__(self, table):
        self.table = table
        self.pages = defaultdict(dict)
        self.fp16_pages = defaultdict(dict)

    def quantize(self, pairs):
        for page, fp16_page, n_rows in pairs:
            self.pages[page] = {row: self.fp16_pages[fp16_page][row][0] for row in range(n_rows)}

    def run(self, updates, tokens):
        """Do what the device would do for a batch of `tokens`."""
        for fp16_page, host_rows in updates.to_host:
            host_rows.by_pool[self] = dict(self.fp16_pages[fp16_page])
        self.quantize(updates.quantize_before)
        for pool, copies in ((self.pages, updates.copies), (self.fp16_pages, updates.fp16_copies)):
            for target, source in copies:
                pool[target] = dict(pool[source])
        for page, fp16_page, _ in updates.dequantize:
            self.fp16_pages[fp16_page] = {row: (token, True) for row, token in self.pages[page].items()}
        for fp16_page, host_rows in updates.from_host:
            self.fp16_pages[fp16_page] = dict(host_rows.by_pool[self])
        for token, slot, fp16_slot in zip(tokens, updates.slots, updates.fp16_slots, strict=True):
            self.fp16_pages[fp16_slot // PAGE][fp16_slot % PAGE] = (token, False)
            if not self.table.ends.centred:
                self.pages[slot // PAGE][slot % PAGE] = token
        self.quantize(updates.quantize_after)

    def check(self, seq, tokens, start, exact_from):
        """Every query of the batch finds each of its keys. From `exact_from` on, no exact key was ever quantized."""
        table = self.table
        sequence = table[seq]
        for query in {start, len(tokens) - 1}:
            for key in range(table.first_visible(query), query + 1):
                page = sequence.pages[key // PAGE - sequence.first_page]
                if key < table.ends.n_first or key >= table.ends.edge(query):
                    token, was_quantized = self.fp16_pages[table.fp16_pages[page]][key % PAGE]
                    assert token == tokens[key]
                    assert not was_quantized or (query < exact_from and key >= table.ends.n_first)
                else:
                    assert self.pages[page][key % PAGE] == tokens[key]


def reusable(table, seq, length, position):
    """Return how much of the first `length` positions of `seq` may be reused, for the logits at `position`."""
    while length >= max(table.shortest_length(seq), 1):
        kept = table.ends.reusable(length, position, partial(table.is_exact, seq), PAGE, table.window)
        if kept == length:
            return length
        length = kept
    return 0


@pytest.mark.parametrize("max_on_host", [0, 6, 100])
@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize("ends", [ExactEnds(20, 16, False), ExactEnds(33, 32, True), ExactEnds(0, 32, True)], ids=str)
def test_every_query_that_gives_logits_sees_exact_ends_whatever_other_sequences_do(ends, window, max_on_host):
    rng = random.Random(0)
    numbers = count()
    table = ExactEndsTable(1 << 16, PAGE, window, ends, ends.fp16_pages_for(N_RUNNING, N_ROWS, PAGE))
    table.max_on_host = max_on_host
    pools = FakePools(table)
    tokens = {}
    exact_from = {}  # This is each sequence's first position whose logits are used.
    running = []
    finished = []
    seen = Counter()
    for _ in range(1500):
        # New sequences start, and most reuse a prefix of another.
        while len(running) < N_RUNNING:
            others = [other for other in tokens if tokens[other]]
            seq = next(numbers)
            running.append(seq)
            tokens[seq] = []
            exact_from[seq] = 0
            if others and rng.random() < 0.8:
                source = rng.choice(others)
                shared = rng.choice([len(tokens[source]), rng.randint(0, len(tokens[source]))])
                exact_from[seq] = shared + rng.choice([0, 5, 100])
                length = reusable(table, source, shared, exact_from[seq])
                seen["whole" if length == shared else "cut"] += 1
                table.fork(source, seq)
                table.truncate(seq, length)
                tokens[seq] = tokens[source][:length]

        # The first sequence is left out of most batches, as one may be that waits for its share of a prefill.
        batch = running if rng.random() < 0.1 else running[1:]
        cuts = sorted(rng.sample(range(1, rng.choice([N_RUNNING, N_ROWS]) + 1), len(batch)))
        counts = {seq: end - start for seq, start, end in zip(batch, [0, *cuts], cuts, strict=False)}
        new_tokens = {seq: [next(numbers) for _ in range(n_rows)] for seq, n_rows in counts.items()}
        updates = table.append(counts)
        pools.run(updates, [token for added in new_tokens.values() for token in added])
        seen["from host"] += len(updates.from_host)
        assert len(table.on_host) <= max_on_host

        for seq, added in new_tokens.items():
            start = len(tokens[seq])
            tokens[seq] = tokens[seq] + added
            pools.check(seq, tokens[seq], start, exact_from[seq])
            if rng.random() < 0.3:  # A draft is rejected.
                del tokens[seq][start + rng.randrange(len(added)) + 1 :]
                table.truncate(seq, len(tokens[seq]))
            if rng.random() < 0.12:  # The sequence ends, and an idle fork keeps its prefix.
                idle = next(numbers)
                finished.append(idle)
                table.fork(seq, idle)
                table.free(seq)
                tokens[idle] = tokens.pop(seq)
                running.remove(seq)
        while len(finished) > 12:
            seq = finished.pop(rng.randrange(len(finished)))
            table.free(seq)
            del tokens[seq]

    assert seen["whole"] > 10
    assert seen["cut"] > 10
    assert bool(seen["from host"]) == bool(max_on_host)
    for seq in tokens:
        table.free(seq)
    assert not table.fp16_pages
    assert not table.on_host
