"""A layout's memory on its device, and the recordings that run there."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

from graphs.attention import Plan
from sycl_backend import Device, Error, Recording, Replay
from sycl_backend.errors import DeviceFault
from syclama.runtime.fit import require_room
from syclama.runtime.forward import Sizes
from syclama.runtime.layout import Layout
from syclama.runtime.network import AttentionState

_KEPT_REPLAYS = 64


class Site:
    def __init__(self, device: Device, layout: Layout) -> None:
        self.device, self.layout = device, layout
        require_room(device, layout)
        device.allocate(layout.cache_buffers + layout.workspace_buffers, f"a context of {layout.settings.n_ctx} tokens")
        for pool in layout.pools.values():
            pool.link(device)
        self._programs = device.programs.prepare(layout.kernels) if layout.kernels else []
        self._replays: OrderedDict[Hashable, Replay] = OrderedDict()
        # Each layer's experts have recordings of their own.
        self._most_replays = _KEPT_REPLAYS + 8 * layout.part.is_host * layout.part.offload.n_mixtures

    def heed_setbacks(self) -> bool:
        """Plan without the variants that have failed in use. Returns whether any is new."""
        facts = self.layout.facts
        if news := not facts.rejected.issuperset(self.device.setbacks):
            self.layout.facts = replace(facts, rejected=facts.rejected.union(self.device.setbacks))
            self._replays.clear()
        return news

    def _survives(self, recording: Recording) -> bool:
        for variants, attempt in recording.risks:
            try:
                attempt(self.device)
            except DeviceFault:
                raise
            except Error as failure:
                for variant in variants:
                    self.device.give_up(variant, str(failure))
                return False
        return True

    def _replay(self, key: Hashable, record: Callable[[], Recording]) -> None:
        if key not in self._replays:
            while not self._survives(recording := record()):
                self.heed_setbacks()
            self._replays[key] = Replay(self.device, recording, self.layout.arena)
            if len(self._replays) > self._most_replays:
                self._replays.popitem(last=False)
        self._replays.move_to_end(key)
        self._replays[key].run()

    def run_layers(self, inputs: np.ndarray, sizes: Sizes, plans: dict[AttentionState, Plan]) -> None:
        if self.layout.part.is_host and not self.layout.part.offload.n_layers:
            return
        self.device.write(self.layout.inputs, inputs)
        key = sizes, *((p.path, p.tiling, p.spec.n_queries, p.spec.n_sequences) for p in plans.values())
        self._replay(key, lambda: self.layout.record_layers(sizes, plans))

    def run_experts(self, layer: int, n_tokens: int) -> None:
        self._replay(("experts", layer, n_tokens), lambda: self.layout.record_experts(layer, n_tokens))

    def read_logits(self, logits: np.ndarray) -> None:
        layout = self.layout
        for first in range(0, len(logits), layout.logit_rows or 1):
            count = min(layout.logit_rows, len(logits) - first)
            self._replay(("logits", first, count), lambda: layout.record_logits(first, count))  # noqa: B023 - called at once
            for row in range(count):
                self.device.read_into(logits[first + row], layout.logits.part(row, 1).place)
        self.device.wait()
