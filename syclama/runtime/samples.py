"""What a memory plan learns from its sample graphs, and a record of it, so that no graph is built twice.

Fitting a model to a card makes several plans of one network, which differ only in their caches.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from dequant import F16
from graphs.attention import WORKSPACE
from sycl_backend import CommandGraph, Kernel
from sycl_backend.arena import Slot
from syclama.layers.network import Network
from syclama.runtime.settings import ContextSettings


class Needs(NamedTuple):
    """What some graphs need between them."""

    scratch_sizes: dict[Slot, int]
    """Attention's workspace is not among these, since it is planned for the context's length."""
    kernels: list[Kernel]
    tunable_ops: list[Hashable]

    @classmethod
    def of(cls, graphs: Iterable[CommandGraph]) -> "Needs":
        return cls.joined(cls(graph.scratch_sizes(), graph.kernels, list(graph.tunable_ops)) for graph in graphs)

    @classmethod
    def joined(cls, parts: Iterable["Needs"]) -> "Needs":
        sizes: dict[Slot, int] = {}
        kernels: list[Kernel] = []
        tunable_ops: list[Hashable] = []
        for part in parts:
            for slot, nbytes in part.scratch_sizes.items():
                sizes[slot] = max(sizes.get(slot, 0), nbytes)
            kernels += part.kernels
            tunable_ops += part.tunable_ops
        sizes.pop((WORKSPACE, 0), None)
        return cls(sizes, list(dict.fromkeys(kernels)), list(dict.fromkeys(tunable_ops)))

    def scratch_beyond(self, other: "Needs") -> "Needs":
        """Keep only the slots that `other` lacks or has smaller."""
        covered = other.scratch_sizes
        return Needs({slot: size for slot, size in self.scratch_sizes.items() if size > covered.get(slot, -1)}, [], [])


_needs_by_network = WeakKeyDictionary[Network, dict[Hashable, Needs]]()


def remembered(network: Network, key: Hashable, measure: Callable[[], Needs]) -> Needs:
    """Call `measure`, unless it has been called with this key, which must hold all that the graphs depend on."""
    # A CPU's matrices may change their layout between two plans, when they are left in the file.
    if network.weights.facts.hardware.kind == "cpu":
        return measure()
    known = _needs_by_network.setdefault(network, {})
    if key not in known:
        known[key] = measure()
    return known[key]


def settings_key(settings: ContextSettings) -> ContextSettings:
    """Leave out what the graph of the layers depends on only through its attention plans and the cache of experts."""
    return replace(settings.pinned(), n_ctx=0, moe_cache_mib=None, head=None, draft=None, image_plan=None)


def without_cache_types(settings: ContextSettings) -> ContextSettings:
    return replace(settings, type_k=F16, type_v=F16, kv_exact=0)
