"""A context's memory on its device, and the forward passes that run in it."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from graphs.attention import Plan
from graphs.cache import PageTable
from graphs.recurrent import Checkpoints
from sycl_backend import Device, Error, Recording, Replay
from syclama.runtime.fit import require_room
from syclama.runtime.forward import Sizes
from syclama.runtime.layout import PAGE_SIZE, Layout, Span

_KEPT_REPLAYS = 64


@dataclass(frozen=True)
class Batch:
    """The next tokens of one sequence."""

    tokens: Sequence[int]
    positions: Sequence[int]  # for RoPE alone; the cache counts its own
    n_wanted: int  # the last ones, which want logits
    seq: Hashable = 0


class Engine:
    def __init__(self, device: Device, layout: Layout) -> None:
        self.device, self.layout = device, layout
        require_room(device, layout)
        device.allocate(layout.cache_buffers + layout.workspace_buffers, f"a context of {layout.settings.n_ctx} tokens")
        for pool in layout.pools.values():
            pool.link(device)
        self._programs = device.programs.prepare(layout.kernels)
        self.tables = {window: PageTable(size, PAGE_SIZE, window) for window, size in layout.capacities.items()}
        self.checkpoints = Checkpoints(layout.n_state_slots) if layout.state_pools else None
        self._replays: OrderedDict[Hashable, Replay] = OrderedDict()
        self.plans: dict[Hashable, Plan] = {}  # the latest of each path and kind of layer
        self.peak_workspace_bytes = 0  # of any plan that has run

    def length(self, seq: Hashable = 0) -> int:
        return self.restart(1 << 62, seq)

    def restart(self, length: int, seq: Hashable = 0) -> int:
        """How much of the first `length` positions can be kept: a recurrent state goes back only to a checkpoint, and
        a window cannot bring back what it has evicted."""
        for table in self.tables.values():
            length = min(length, table[seq].length if seq in table.sequences else 0)
        if self.checkpoints:
            length = self.checkpoints.restart(seq, length)
        return length if length and all(table.shortest_length(seq) <= length for table in self.tables.values()) else 0

    def truncate(self, length: int, seq: Hashable = 0) -> None:
        """Keep `restart(length)` positions. The caller evaluates the others again."""
        length = self.restart(length, seq)
        for table in self.tables.values():
            if seq in table.sequences:
                table.truncate(seq, length)
        if self.checkpoints:
            self.checkpoints.truncate(seq, length)

    def fork(self, source: Hashable, target: Hashable) -> None:
        """Start `target` as a copy of `source`. They share pages and states until one of them writes."""
        for table in self.tables.values():
            table.fork(source, target)
        if self.checkpoints:
            self.checkpoints.fork(source, target)

    def free(self, seq: Hashable) -> None:
        for table in self.tables.values():
            if seq in table.sequences:
                table.free(seq)
        if self.checkpoints:
            self.checkpoints.free(seq)

    def has_room(self, counts: Mapping[Hashable, int]) -> bool:
        try:
            for table in self.tables.values():
                table.check_room(counts)
        except Error:
            return False
        return True

    def _replay(self, key: Hashable, record: Callable[[], Recording]) -> None:
        if key not in self._replays:
            self._replays[key] = Replay(self.device, record(), self.layout.arena)
            if len(self._replays) > _KEPT_REPLAYS:
                self._replays.popitem(last=False)
        self._replays.move_to_end(key)
        self._replays[key].run()

    def forward(self, batches: Sequence[Batch], logits: np.ndarray) -> None:
        """Append `batches`, and fill a row of `logits` for each wanted token. An interrupt appends nothing."""
        starts = {batch.seq: self.length(batch.seq) for batch in batches}
        try:
            self._run_layers(batches, [Span(len(b.tokens), starts[b.seq] + len(b.tokens), b.n_wanted) for b in batches])
            self._read_logits(logits)
        except BaseException:
            for seq, start in starts.items():
                self.truncate(start, seq)
            raise

    def _make_room(self, counts: Mapping[Hashable, int], wanted: Mapping[Hashable, int]) -> None:
        """Find pages and slots for the new tokens, and tell the kernels."""
        device, layout = self.device, self.layout
        for window, table in self.tables.items():
            appended = table.append(counts)
            for pool in layout.pools.values() if appended.copies else ():
                pool.copy_pages(device, appended.copies if pool.shape.window == window else ())
            layout.batches[window, False].write(device, table, counts, appended.slots)
            if (window, True) in layout.batches:
                layout.batches[window, True].write(device, table, wanted)
        if self.checkpoints:
            device.write(layout.moves, np.array(self.checkpoints.append(counts), np.int32))

    def _run_layers(self, batches: Sequence[Batch], spans: list[Span]) -> None:
        layout, plans = self.layout, self.layout.plans(spans)
        self._make_room({b.seq: len(b.tokens) for b in batches}, {b.seq: b.n_wanted for b in batches if b.n_wanted})
        tokens, positions = [t for b in batches for t in b.tokens], [p for b in batches for p in b.positions]
        ends = accumulate(span.n_rows for span in spans)
        wanted = [row for span, end in zip(spans, ends, strict=True) for row in range(end - span.n_wanted, end)]
        self.device.write(layout.inputs, np.array(tokens + positions + wanted, np.int32))
        sizes = Sizes(len(tokens), len(wanted), len(batches))
        key = sizes, *((p.path, p.tiling, p.spec.n_queries, p.spec.n_sequences) for p in plans.values())
        self._replay(key, lambda: layout.record_layers(sizes, plans))
        for state, plan in plans.items():
            self.plans.pop((plan.path, state), None)
            self.plans[plan.path, state] = plan
            self.peak_workspace_bytes = max(self.peak_workspace_bytes, plan.workspace_bytes)

    def _read_logits(self, logits: np.ndarray) -> None:
        layout = self.layout
        for first in range(0, len(logits), layout.logit_rows):
            count = min(layout.logit_rows, len(logits) - first)
            self._replay(("logits", first, count), lambda: layout.record_logits(first, count))  # noqa: B023 - called at once
            for row in range(count):
                self.device.read_into(logits[first + row], layout.logits.part(row, 1).place)
        self.device.wait()
