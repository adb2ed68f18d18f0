"""Any series of appends, rollbacks, forks and frees agrees with a dense model that forgets nothing."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import syclama
from bench.ops import reference
from graphs.tuning import blocks
from tests.support.models import worst_nmse

NAMES = st.sampled_from("abc")
PAGE = 16
SIZE = 32
PATHS = st.sampled_from(["tiled", "split", "fused", "chunked"])


class CacheAgainstDenseModel(RuleBasedStateMachine):
    """Applies random operations to a `KVCache` and to a plain copy of its contents, and compares their attention."""

    @initialize(window=st.sampled_from([None, 1, 16, 21, 40]), pages=st.sampled_from([6, 12, 40]))
    def start(self, window, pages):
        self.cache = syclama.KVCache(2, SIZE, pages * PAGE, "q8_0", "q8_0", window=window, page_size=PAGE)
        self.window = window
        self.pages = pages
        self.rng = np.random.default_rng(0)
        self.dense = {}  # This has each sequence's K and V, as [tokens, 2, heads, size].
        self.latest = {}  # This has how many of its tokens came with its latest append.

    def existing(self, data):
        return data.draw(st.sampled_from(sorted(self.dense)))

    @rule(counts=st.dictionaries(NAMES, st.integers(1, 45), min_size=1), path=PATHS)
    def append_and_attend(self, counts, path):
        new = blocks.storable(self.rng, "q8_0", (sum(counts.values()), 2, 2, SIZE))
        try:
            self.cache.append(new[:, 0], new[:, 1], counts)
        except syclama.Error as error:
            lengths = [len(self.dense.get(name, ())) + counts.get(name, 0) for name in "abc"]
            assert "full" in str(error) and sum(-(-length // PAGE) for length in lengths) > self.pages
            return
        for name, rows in zip(counts, np.split(new, np.cumsum(list(counts.values()))[:-1]), strict=True):
            self.dense[name] = np.concatenate([self.dense.get(name, new[:0]), rows])
            self.latest[name] = len(rows)
        self.attend(counts, path)

    def attend(self, counts, path):
        queries = [3 * self.rng.standard_normal((count, 4, SIZE), np.float32) for count in counts.values()]
        biases = [self.rng.standard_normal((1, count, len(self.dense[name]))) for name, count in counts.items()]
        found = syclama.attention(np.concatenate(queries), self.cache, counts, bias=biases, path=path)
        expected = [
            reference.attention(q, *self.dense[name].swapaxes(0, 1), window=self.window, bias=bias)[0]
            for name, q, bias in zip(counts, queries, biases, strict=True)
        ]
        assert worst_nmse(found, np.concatenate(expected)) <= 1e-5

    @precondition(lambda self: self.dense)
    @rule(data=st.data(), back=st.integers(0, 60))
    def truncate(self, data, back):
        name = self.existing(data)
        length = max(len(self.dense[name]) - back, 0)
        try:
            self.cache.truncate(length, name)
        except syclama.Error as error:
            assert "evicted" in str(error) and self.window and back > self.latest[name]
            return
        self.dense[name] = self.dense[name][:length]
        self.latest[name] = max(self.latest[name] - back, 0)

    @precondition(lambda self: 0 < len(self.dense) < 3)
    @rule(data=st.data())
    def fork(self, data):
        source = self.existing(data)
        target = min(set("abc") - set(self.dense))
        self.cache.fork(source, target)
        self.dense[target] = self.dense[source]
        self.latest[target] = self.latest[source]

    @precondition(lambda self: self.dense)
    @rule(data=st.data())
    def free(self, data):
        name = self.existing(data)
        self.cache.free(name)
        del self.dense[name]

    @invariant()
    def every_sequence_is_whole(self):
        assert [self.cache.length(name) for name in "abc"] == [len(self.dense.get(name, ())) for name in "abc"]
        if newest := {name: 1 for name, rows in self.dense.items() if len(rows) and self.latest[name]}:
            self.attend(newest, "split")

    def teardown(self):
        if hasattr(self, "cache"):
            for name in self.dense:
                self.cache.free(name)
            whole = np.ones((self.pages * PAGE, 2, SIZE), np.float32)
            self.cache.append(whole, whole)  # This fits only if no page has leaked.


TestCache = CacheAgainstDenseModel.TestCase
TestCache.settings = settings(max_examples=25, stateful_step_count=30, derandomize=True, deadline=None, database=None)
