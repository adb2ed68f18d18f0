"""Cases for SELECT_BLOCKS: an indexer scores a sequence's blocks for each query, and takes the best."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bench.ops.case import Case, Mismatch, Workload, require_equal, run
from bench.ops.transfer import upload_rows
from graphs.cache import BatchIndex
from graphs.cache.batch import Segment
from graphs.cache.block_key import BlockKeyLayout
from graphs.selection import SelectionSpec, select_blocks
from graphs.tuning.limits import timed
from graphs.tuning.reference import block_key_rows, round_index_heads
from sycl_backend import Buffer, CommandGraph, Device, ExecutableGraph, ceil_div

_MIN_AGREEMENT = 0.97
"""With outliers, this share of the chosen blocks must be those that unrounded keys and queries would give."""
_GRID = 64  # Inputs are multiples of 1 / _GRID, so that f32 rotates them exactly.
_POISON = 0xFF
_PAGE_TAIL_BYTES = 12  # Pages may hold more than keys.


def _scores(query: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Score keys [blocks, size] for a query [heads, size], in float64."""
    return np.maximum(keys @ query.T, 0).sum(axis=1)


@dataclass(frozen=True)
class SelectBlocks(Case):
    """Chooses `n_blocks` blocks for each query. The table must equal float64's, from operands that are rounded alike.

    `seqs` lists the sequences as "depth:queries", joined by "+". `fill` more rows pad the batch. `kv` is the bound on
    the sequences' lengths that the operation is given, if that is more than the longest has.
    """

    OP = "SELECT_BLOCKS"

    hs: int
    nh: int
    type: str
    n_blocks: int
    seqs: str
    values: str = "random"
    block: int = 4
    page: int = 64
    fill: int = 0
    kv: int = 0

    @property
    def _sequences(self) -> list[tuple[int, int]]:
        pairs = (sequence.split(":") for sequence in self.seqs.split("+"))
        return [(int(depth), int(n_queries)) for depth, n_queries in pairs]

    @property
    def _spec(self) -> SelectionSpec:
        sequences = self._sequences
        return SelectionSpec(
            BlockKeyLayout(self.hs, quantized=self.type == "i8"),
            self.nh,
            self.block,
            self.n_blocks,
            self.page,
            n_keys=max(self.kv, *map(sum, sequences)),
            n_rows=sum(n_queries for _, n_queries in sequences) + self.fill,
            n_sequences=len(sequences) + (1 if self.fill else 0),
        )

    def _random(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        values = rng.standard_normal((*shape, self.hs), np.float32)
        if self.values == "outliers":  # A few channels are large and nearly constant, as in trained models.
            values[..., -3:] += 12
        return np.rint(values * _GRID) / _GRID

    def _queries(self, rng: np.random.Generator) -> np.ndarray:
        queries = self._random(rng, self._spec.n_rows, self.nh)
        if self.values == "zero":
            queries[..., 0] = -100
        if self.values == "nan":  # The table must still name only blocks that exist. All of them tie.
            queries[:] = np.nan
        return queries

    def _keys(self, rng: np.random.Generator, n_blocks: int) -> tuple[np.ndarray, np.ndarray]:
        """Return distinct keys, and which of them each block has. Blocks with the same key must tie."""
        keys = self._random(rng, 5 if self.values == "ties" else n_blocks)
        if self.values == "zero":  # ReLU removes every product.
            keys[:, 0] = 100
        return keys, rng.integers(len(keys), size=n_blocks) if self.values == "ties" else np.arange(n_blocks)

    def _record(self, device: Device, queries: np.ndarray, keys: list[np.ndarray]) -> tuple[CommandGraph, Buffer]:
        """Scatter the sequences' keys over pages, in which all else is NaN. Return the graph and its table."""
        spec = self._spec
        page_blocks = self.page // self.block
        key_bytes = spec.layout.key_bytes
        page_counts = [ceil_div(depth + n_queries, self.page) for depth, n_queries in self._sequences]
        pages = self.rng().permutation(sum(page_counts))
        pool = np.full((len(pages), page_blocks, key_bytes), _POISON, np.uint8)
        segments = []
        first_row = 0
        first_page = 0
        for (depth, n_queries), n_pages, own_keys in zip(self._sequences, page_counts, keys, strict=True):
            rows = block_key_rows(own_keys, spec.layout)
            page, place = np.divmod(np.arange(len(rows)), page_blocks)
            pool[pages[first_page + page], place] = rows
            segments.append(Segment(first_row, n_queries, depth + n_queries, first_page, 0, depth, 1))
            first_row += n_queries
            first_page += n_pages
        if self.fill:
            segments.append(Segment(first_row, self.fill, 0, 0, 0, -self.fill - 1, 1))

        batch = BatchIndex(spec.n_sequences, spec.n_rows, len(pages))
        device.allocate(batch.buffers)
        batch.upload(device, segments, [-1] * spec.n_rows, array("i", pages.tolist()))
        pool = np.pad(pool.reshape(len(pages), -1), ((0, 0), (0, _PAGE_TAIL_BYTES)), constant_values=_POISON)
        table = device.upload(np.full((spec.n_rows, self.n_blocks + 1), -2, np.int32))
        graph = CommandGraph(device.facts)
        query_rows = upload_rows(device, queries.reshape(spec.n_rows, -1))
        select_blocks(graph, spec, query_rows, device.upload(pool), pool.shape[1], batch, table)
        return graph, table

    def _reference(self, queries: np.ndarray, keys: list[tuple[np.ndarray, np.ndarray]], rounded: bool) -> np.ndarray:
        def operand(values: np.ndarray) -> np.ndarray:
            stored, scales = round_index_heads(values, BlockKeyLayout(self.hs, quantized=rounded))
            return stored.astype(np.float64) * scales

        table = np.full((len(queries), self.n_blocks + 1), -1, np.int32)
        rows = zip(table, operand(queries), strict=True)
        for (depth, n_queries), (distinct, key_of_block) in zip(self._sequences, keys, strict=True):
            distinct = operand(distinct)
            for position in range(depth, depth + n_queries):
                row, query = next(rows)
                n_finished, n_open = divmod(position + 1, self.block)
                scores = _scores(query, distinct)[key_of_block[:n_finished]]
                best = np.sort(np.argsort(-scores, kind="stable")[: self.n_blocks])
                row[: len(best)] = best
                row[-1] = n_finished if n_open else -1
        return table

    def _inputs(self) -> tuple[np.ndarray, list[tuple[np.ndarray, np.ndarray]]]:
        rng = self.rng()
        return self._queries(rng), [self._keys(rng, sum(sequence) // self.block) for sequence in self._sequences]

    def check(self, device: Device) -> str:
        queries, keys = self._inputs()
        graph, table = self._record(device, queries, [distinct[key_of_block] for distinct, key_of_block in keys])
        run(device, graph)
        got = device.read(table, len(queries) * (self.n_blocks + 1), np.int32).reshape(len(queries), -1)
        if self.values == "nan":
            queries[:] = 0
        note = require_equal("the table", got, self._reference(queries, keys, rounded=self.type == "i8"))
        if self.values != "outliers":
            return note
        unrounded = self._reference(queries, keys, rounded=False)
        agreement = np.mean([np.isin(row, other) for row, other in zip(got, unrounded, strict=True)])
        if agreement < _MIN_AGREEMENT:
            raise Mismatch(f"only {agreement:.1%} of the blocks are those that unrounded operands would give")
        return f"{note}, and {agreement:.1%} as without rounding"

    def workload(self, device: Device) -> Workload:
        queries, keys = self._inputs()
        graph, _ = self._record(device, queries, [distinct[key_of_block] for distinct, key_of_block in keys])
        executable = ExecutableGraph(device, graph)
        n_scores = sum(n_queries * (depth + n_queries // 2) // self.block for depth, n_queries in self._sequences)
        nbytes = sum(len(key_of_block) for _, key_of_block in keys) * self._spec.layout.key_bytes
        return Workload(lambda: timed(device, executable), 2 * n_scores * self.nh * self.hs, nbytes)


def cases() -> Iterator[Case]:
    for shape in ((256, 16, "i8"), (24, 3, "f32")):
        yield SelectBlocks(*shape, 8, "0:45")  # These have no block, fewer than the budget, as many, and more.
        yield SelectBlocks(*shape, 8, "254:3+0:1+511:1+20:2+125:5", fill=3)
        yield SelectBlocks(*shape, 20, "700:3", "ties")
        yield SelectBlocks(*shape, 20, "700:3", "zero")
        yield SelectBlocks(*shape, 20, "700:3", "nan")
        yield SelectBlocks(*shape, 5, "150:3+31:2", page=16)
        yield SelectBlocks(*shape, 5, "600:3", block=2, page=256)
        yield SelectBlocks(*shape, 1, "300:2", block=16, page=16)
        yield SelectBlocks(*shape, 8, "100:4+50:3", kv=1 << 23)  # So long a bound cuts the batch into chunks.
    yield SelectBlocks(256, 16, "i8", 512, "9000:1", "outliers")
    yield SelectBlocks(24, 3, "f32", 8, "60:70")
    for values in ("random", "ties", "zero"):
        yield SelectBlocks(24, 3, "f32", 512, "24000:1", values, block=1)
    yield SelectBlocks(24, 3, "f32", 5000, "7000:1", block=1)
    yield SelectBlocks(256, 4, "i8", 8, "200:3+90:4")
    yield SelectBlocks(128, 4, "i8", 8, "200:3+90:4")
    yield SelectBlocks(72, 6, "i8", 8, "200:3")
    yield SelectBlocks(512, 2, "i8", 8, "200:3")


def perf_cases() -> Iterator[Case]:
    for depth in (32768, 131072):
        for n_queries in (1, 512):
            yield SelectBlocks(256, 16, "i8", 512, f"{depth}:{n_queries}")
