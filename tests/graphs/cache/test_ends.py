"""The bookkeeping of exact ends, against a device that keeps names in place of rows."""

import random
from collections import Counter, defaultdict
from functools import partial
from itertools import count

import pytest

from graphs.cache import ExactEnds, ExactEndsTable

PAGE, N_SLOTS, N_ROWS = 16, 3, 40


class Rows:
    """A row is its name, and whether it has been quantized."""

    def __init__(self, table):
        self.table, self.pages, self.twins = table, defaultdict(dict), defaultdict(dict)

    def quantize_pages(self, jobs):
        for page, twin, n_rows in jobs:
            self.pages[page] = {row: self.twins[twin][row][0] for row in range(n_rows)}

    def run(self, appended, names):
        for twin, host_rows in appended.to_host:
            host_rows.by_pool[self] = dict(self.twins[twin])
        self.quantize_pages(appended.quantize_before)
        for pool, copies in ((self.pages, appended.copies), (self.twins, appended.fp16_copies)):
            for target, source in copies:
                pool[target] = dict(pool[source])
        for page, twin, _ in appended.dequantize:
            self.twins[twin] = {row: (name, True) for row, name in self.pages[page].items()}
        for twin, host_rows in appended.from_host:
            self.twins[twin] = dict(host_rows.by_pool[self])
        for name, slot, twin_slot in zip(names, appended.slots, appended.fp16_slots, strict=True):
            self.twins[twin_slot // PAGE][twin_slot % PAGE] = name, False
            if not self.table.ends.centred:
                self.pages[slot // PAGE][slot % PAGE] = name
        self.quantize_pages(appended.quantize_after)

    def check(self, seq, names, start, exact_from):
        """Every query of the batch finds each of its keys. From `exact_from` on, no exact key was ever quantized."""
        table, sequence = self.table, self.table[seq]
        for query in {start, len(names) - 1}:
            for key in range(table.first_visible(query), query + 1):
                page = sequence.pages[key // PAGE - sequence.first_page]
                if key < table.ends.n_first or key >= table.ends.edge(query):
                    name, was_quantized = self.twins[table.fp16_pages[page]][key % PAGE]
                    assert name == names[key]
                    assert not was_quantized or (query < exact_from and key >= table.ends.n_first)
                else:
                    assert self.pages[page][key % PAGE] == names[key]


def reusable(table, seq, length, position):
    while length >= max(table.shortest_length(seq), 1):
        kept = table.ends.reusable(length, position, partial(table.is_exact, seq), PAGE, table.window)
        if kept == length:
            return length
        length = kept
    return 0


@pytest.mark.parametrize("max_on_host", [0, 6, 100])
@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize("ends", [ExactEnds(20, 16, False), ExactEnds(33, 32, True), ExactEnds(0, 32, True)], ids=str)
def test_every_query_whose_logits_are_wanted_sees_exact_ends_whatever_the_others_do(ends, window, max_on_host):
    draw = random.Random(0)
    numbers = count()
    table = ExactEndsTable(1 << 16, PAGE, window, ends, ends.fp16_pages_for(N_SLOTS, N_ROWS, PAGE))
    table.max_on_host = max_on_host
    rows = Rows(table)
    names, exact_from, running, kept = {}, {}, [], []
    seen = Counter()
    for _ in range(1500):
        while len(running) < N_SLOTS:
            others = [other for other in names if names[other]]
            running.append(seq := next(numbers))
            names[seq] = []
            exact_from[seq] = 0
            if others and draw.random() < 0.8:
                source = draw.choice(others)
                shared = draw.choice([len(names[source]), draw.randint(0, len(names[source]))])
                exact_from[seq] = shared + draw.choice([0, 5, 100])
                length = reusable(table, source, shared, exact_from[seq])
                seen.update(whole=length == shared, cut=length < shared)
                table.fork(source, seq)
                table.truncate(seq, length)
                names[seq] = names[source][:length]
        # The first sequence is left out of most batches, as one may be that waits for its share of a prefill.
        batch = running if draw.random() < 0.1 else running[1:]
        cuts = sorted(draw.sample(range(1, draw.choice([N_SLOTS, N_ROWS]) + 1), len(batch)))
        counts = {seq: end - start for seq, start, end in zip(batch, [0, *cuts], cuts, strict=False)}
        new = {seq: [next(numbers) for _ in range(n)] for seq, n in counts.items()}
        appended = table.append(counts)
        rows.run(appended, [name for own in new.values() for name in own])
        seen.update(returned=len(appended.from_host))
        assert len(table.on_host) <= max_on_host
        for seq, own in new.items():
            start = len(names[seq])
            names[seq] = names[seq] + own
            rows.check(seq, names[seq], start, exact_from[seq])
            if draw.random() < 0.3:  # A draft is rejected.
                del names[seq][start + draw.randrange(len(own)) + 1 :]
                table.truncate(seq, len(names[seq]))
            if draw.random() < 0.12:
                kept.append(finished := next(numbers))
                table.fork(seq, finished)
                table.free(seq)
                names[finished] = names.pop(seq)
                running.remove(seq)
        while len(kept) > 12:
            table.free(seq := kept.pop(draw.randrange(len(kept))))
            del names[seq]
    assert seen["whole"] > 10 and seen["cut"] > 10
    assert bool(seen["returned"]) == bool(max_on_host)
    for seq in names:
        table.free(seq)
    assert not table.fp16_pages and not table.on_host
