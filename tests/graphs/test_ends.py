"""The bookkeeping of exact ends, against a device that keeps names in place of rows."""

import random
from collections import defaultdict
from itertools import count

import pytest

from graphs.cache import Ends, TwinnedTable

PAGE, N_SLOTS, N_ROWS = 16, 3, 40


class Rows:
    """A row is its name, and whether it has been quantized."""

    def __init__(self, table):
        self.table, self.pages, self.twins = table, defaultdict(dict), defaultdict(dict)

    def seal(self, jobs):
        for page, twin, n_rows in jobs:
            self.pages[page] = {row: self.twins[twin][row][0] for row in range(n_rows)}

    def run(self, appended, names):
        self.seal(appended.unfinished)
        for pool, copies in ((self.pages, appended.copies), (self.twins, appended.twin_copies)):
            for target, source in copies:
                pool[target] = dict(pool[source])
        for page, twin, _ in appended.opened:
            self.twins[twin] = {row: (name, True) for row, name in self.pages[page].items()}
        for name, slot, twin_slot in zip(names, appended.slots, appended.twin_slots, strict=True):
            self.twins[twin_slot // PAGE][twin_slot % PAGE] = name, False
            if not self.table.ends.centred:
                self.pages[slot // PAGE][slot % PAGE] = name
        self.seal(appended.completed)

    def check(self, seq, names, start, exact_from):
        """Every query of the batch finds each of its keys, and those that must be exact have never been quantized."""
        table, sequence = self.table, self.table[seq]
        for query in {start, len(names) - 1}:
            for key in range(table.first_visible(query), query + 1):
                page = sequence.pages[key // PAGE - sequence.first_page]
                if key < table.ends.n_first or key >= table.ends.edge(query):
                    name, was_quantized = self.twins[table.twins[page]][key % PAGE]
                    assert name == names[key] and not (was_quantized and key >= exact_from)
                else:
                    assert self.pages[page][key % PAGE] == names[key]


@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize("ends", [Ends(20, 16, False), Ends(33, 32, True), Ends(0, 32, True)], ids=str)
def test_running_sequences_keep_their_exact_rows_whatever_the_others_do(ends, window):
    draw, numbers = random.Random(0), count()
    table = TwinnedTable(1 << 16, PAGE, window, ends, ends.twins_for(N_SLOTS, N_ROWS, PAGE))
    rows, names, exact_from, running, kept, n_opened = Rows(table), {}, {}, [], [], 0
    for _ in range(600):
        while len(running) < N_SLOTS:
            running.append(seq := next(numbers))
            names[seq] = []
            if names and draw.random() < 0.7 and (others := [other for other in names if names[other]]):
                table.fork(source := draw.choice(others), seq)
                length = draw.choice([len(names[source]), draw.randint(table.shortest_length(seq), len(names[source]))])
                table.truncate(seq, length)
                names[seq] = names[source][:length]
            exact_from[seq] = len(names[seq])
        cuts = sorted(draw.sample(range(1, draw.choice([N_SLOTS, N_ROWS]) + 1), N_SLOTS))
        counts = {seq: end - start for seq, start, end in zip(running, [0, *cuts], cuts, strict=False)}
        new = {seq: [next(numbers) for _ in range(n)] for seq, n in counts.items()}
        rows.run(appended := table.append(counts), [name for own in new.values() for name in own])
        n_opened += len(appended.opened)
        for seq, own in new.items():
            start, names[seq] = len(names[seq]), names[seq] + own
            rows.check(seq, names[seq], start, exact_from[seq])
            if draw.random() < 0.3:  # a rejected draft
                del names[seq][start + draw.randrange(len(own)) + 1 :]
                table.truncate(seq, len(names[seq]))
            if draw.random() < 0.08:
                running.remove(seq), kept.append(seq)
        if len(kept) > 12:
            table.free(seq := kept.pop(draw.randrange(len(kept))))
            del names[seq]
    assert n_opened > 10
    for seq in names:
        table.free(seq)
    assert not table.twins
