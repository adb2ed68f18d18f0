"""A context's memory on its device, and the forward passes that run in it."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from graphs.attention import Plan
from graphs.cache import PageTable
from sycl_backend import Device, Recording, Replay
from syclama.runtime.fit import require_room
from syclama.runtime.layout import PAGE_SIZE, Layout

_KEPT_REPLAYS = 32


@dataclass(frozen=True)
class Batch:
    """The next tokens of one sequence."""

    tokens: Sequence[int]
    positions: Sequence[int]  # for RoPE alone; the cache counts its own
    wanted: Sequence[int]  # the rows that want logits
    seq: Hashable = 0


class Engine:
    def __init__(self, device: Device, layout: Layout) -> None:
        self.device, self.layout = device, layout
        require_room(device, layout)
        device.allocate(layout.cache_buffers + layout.workspace_buffers, f"a context of {layout.settings.n_ctx} tokens")
        for pool in layout.pools:
            pool.link(device)
        self._programs = device.programs.prepare(layout.kernels)
        self.tables = {window: PageTable(size, PAGE_SIZE, window) for window, size in layout.capacities.items()}
        self._replays: OrderedDict[Hashable, Replay] = OrderedDict()
        self.plans: dict[Hashable, Plan] = {}  # the latest of each path and kind of layer
        self.peak_workspace_bytes = 0  # of any plan that has run

    def length(self, seq: Hashable = 0) -> int:
        table = next(iter(self.tables.values()))
        return table[seq].length if seq in table.sequences else 0

    def truncate(self, length: int, seq: Hashable = 0) -> None:
        tables = [table for table in self.tables.values() if seq in table.sequences and table[seq].length > length]
        for table in tables:
            table.check_truncate(seq, length)
        for table in tables:
            table.truncate(seq, length)

    def _replay(self, key: Hashable, record: Callable[[], Recording]) -> None:
        if key not in self._replays:
            self._replays[key] = Replay(self.device, record(), self.layout.arena)
            if len(self._replays) > _KEPT_REPLAYS:
                self._replays.popitem(last=False)
        self._replays.move_to_end(key)
        self._replays[key].run()

    def forward(self, batch: Batch, logits: np.ndarray) -> None:
        """Append `batch`, and fill a row of `logits` for each wanted token. An interrupt appends nothing."""
        start = self.length(batch.seq)
        try:
            self._run_layers(batch, start + len(batch.tokens))
            self._read_logits(logits)
        except BaseException:
            self.truncate(start, batch.seq)
            raise

    def _run_layers(self, batch: Batch, length: int) -> None:
        layout, n_tokens, n_wanted = self.layout, len(batch.tokens), len(batch.wanted)
        plans, counts = layout.plans(n_tokens, length), {batch.seq: n_tokens}
        for window, table in self.tables.items():
            layout.batches[window].write(self.device, table, counts, table.append(counts).slots)
        self.device.write(layout.inputs, np.array([*batch.tokens, *batch.positions, *batch.wanted], np.int32))
        key = n_tokens, n_wanted, *((plan.path, plan.tiling) for plan in plans.values())
        self._replay(key, lambda: layout.record_layers(n_tokens, n_wanted, plans))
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
