"""A context's sequences, and the forward passes that extend them."""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from graphs.attention import Plan
from graphs.cache import PageTable
from graphs.recurrent import Checkpoints
from sycl_backend import Device, Error
from syclama.runtime.forward import Sizes
from syclama.runtime.layout import Layout, Span
from syclama.runtime.site import Site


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
        self.sites = [
            Site(device if part is layout else device.backend.host(part.facts), part) for part in layout.sites
        ]
        if layout.host:
            layout.links.host = weakref.proxy(self.sites[0])  # a cycle would keep the memory after the engine is gone
        self.tables = {window: PageTable(size, layout.page_span, window) for window, size in layout.capacities.items()}
        self.checkpoints = Checkpoints(layout.n_state_slots) if layout.is_recurrent else None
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

    def site_of(self, layer: int) -> Site:
        return next(site for site in self.sites if site.layout.part.runs(layer))

    def forward(self, batches: Sequence[Batch], logits: np.ndarray) -> None:
        """Append `batches`, and fill a row of `logits` for each wanted token. An interrupt appends nothing."""
        starts = {batch.seq: self.length(batch.seq) for batch in batches}
        try:
            self._run_layers(batches, [Span(len(b.tokens), starts[b.seq] + len(b.tokens), b.n_wanted) for b in batches])
            self.sites[-1].read_logits(logits)
        except BaseException:
            for seq, start in starts.items():
                self.truncate(start, seq)
            raise

    def _make_room(self, counts: Mapping[Hashable, int], wanted: Mapping[Hashable, int]) -> None:
        """Find pages and slots for the new tokens, and tell the kernels."""
        appended = {window: table.append(counts) for window, table in self.tables.items()}
        moves = np.array(self.checkpoints.append(counts), np.int32) if self.checkpoints else None
        for device, layout in ((site.device, site.layout) for site in self.sites):
            for pool in layout.pools.values():
                if copies := appended[pool.shape.window].copies:
                    pool.copy_pages(device, copies)
            for (window, wanted_only), index in layout.batches.items():
                slots = () if wanted_only else appended[window].slots
                index.write(device, self.tables[window], wanted if wanted_only else counts, slots)
            if moves is not None and layout.state_pools:
                device.write(layout.moves, moves)

    def _announce(self, batches: Sequence[Batch]) -> None:
        """These have been planned, and are about to run."""

    def _run_layers(self, batches: Sequence[Batch], spans: list[Span]) -> None:
        planned = [(site, site.layout.plans(spans)) for site in self.sites]
        self._announce(batches)
        self._make_room({b.seq: len(b.tokens) for b in batches}, {b.seq: b.n_wanted for b in batches if b.n_wanted})
        tokens, positions = [t for b in batches for t in b.tokens], [p for b in batches for p in b.positions]
        ends = accumulate(span.n_rows for span in spans)
        wanted = [row for span, end in zip(spans, ends, strict=True) for row in range(end - span.n_wanted, end)]
        inputs, sizes = np.array(tokens + positions + wanted, np.int32), Sizes(len(tokens), len(wanted), len(batches))
        for site, plans in planned:
            site.run_layers(inputs, sizes, plans)
            for state, plan in (site.layout.plans(spans) if site.heed_setbacks() else plans).items():
                self.plans.pop((plan.path, state, site.layout.part.is_host), None)
                self.plans[plan.path, state, site.layout.part.is_host] = plan
                self.peak_workspace_bytes = max(self.peak_workspace_bytes, plan.workspace_bytes)
