"""Counts the planned bytes of models that share devices, and lets a new one be fitted as if it were alone.

A "memory" is what models compete for: a discrete card's own, or the host's, which CPUs and integrated GPUs share.
"""

from collections import Counter
from collections.abc import Callable, Hashable

from graphs.matmul.matrix import STAGING_BYTES
from graphs.tuning import tuner_of
from sycl_backend import Device
from syclama.devices import Devices, Neighbours
from syclama.layers.network import Network
from syclama.model import Model
from syclama.options import LLMOptions
from syclama.runtime.fit import affordable_plan, require_room, room_on
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.model_settings import settings_for
from syclama.runtime.room import Room, draft_plan, margins, spare_bytes
from syclama.runtime.settings import ContextSettings
from syclama.runtime.stages import device_of

HOST = "host"
# Without --fit-target, models stay side by side while they leave this much for the driver and other programs.
_MARGIN_BYTES = 256 << 20

Bytes = Counter[Hashable]  # It maps each memory to a number of bytes.


def memory_of(device: Device) -> Hashable:
    return device if device.hardware.discrete else HOST


def planned_bytes(memory_plan: MemoryPlan, device: Device) -> Bytes:
    """Return all that a model takes once it is loaded. Its last stage runs on `device`."""
    total = Bytes()
    for plan in (*memory_plan.per_device, draft_plan(memory_plan)):
        if plan:
            memory = memory_of(device_of(plan.network, device))
            total[memory] += plan.weights_bytes + plan.kv_bytes + plan.workspace_bytes
    if memory_plan.settings.image_plan and not memory_plan.own_image_plan:
        total[HOST] += memory_plan.settings.image_plan.nbytes
    return total


def _bytes_to_load(memory_plan: MemoryPlan, device: Device) -> Bytes:
    """Loading also borrows a staging buffer, which may be larger than a small model's whole context."""
    return Bytes({memory: nbytes + STAGING_BYTES for memory, nbytes in planned_bytes(memory_plan, device).items()})


def bytes_when_alone(model: Model, options: LLMOptions) -> Bytes:
    """Plan a small model, with no projector or draft model, as if its device were empty. Nothing is allocated."""
    settings = settings_for(model.network, options, draft_file=None)
    memory_plan = affordable_plan(model.network, tuner_of(model.device).facts(), settings, room_on(None))
    return _bytes_to_load(memory_plan, model.device)


class Newcomer(Neighbours):
    """Fits one model into the memory that there would be without the others, and then has them make room."""

    def __init__(
        self,
        held: Bytes,
        host_bytes: int,
        reserved_bytes: Callable[[Device, int], int],
        evict: Callable[[Bytes], None],
    ) -> None:
        """The other models have `held` bytes, and `host_bytes` were free on the host before any of them was loaded.

        Given a device and its free bytes, `reserved_bytes` returns what embedders and rerankers would like of them.
        `evict` unloads other models that have at least the given bytes, or else all that have any of them.
        """
        self._held = held
        self._host_bytes = host_bytes
        self._reserved_bytes = reserved_bytes
        self._evict = evict
        self._room: Room | None = None

    def _free_when_alone(self, device: Device) -> int:
        memory = memory_of(device)
        free = device.free_bytes() + self._held[memory]
        # The system counts a cache's pages as free until they are written, so those would count twice.
        return min(free, self._host_bytes) if memory == HOST else free

    def room(self, devices: Devices, network: Network, settings: ContextSettings) -> Room:
        if self._room is None:
            device = devices.device
            reserved = Bytes({memory_of(device): self._affordable_reserve(devices, network, settings)})
            self._room = room_on(device, lambda each: self._free_when_alone(each) - reserved[memory_of(each)])
        return self._room

    def _affordable_reserve(self, devices: Devices, network: Network, settings: ContextSettings) -> int:
        """Small models get room out of a long default context, but are never the reason why a model is offloaded."""
        device = devices.device
        wanted = self._reserved_bytes(device, self._free_when_alone(device))
        if not wanted:
            return 0
        if settings.n_ctx_limit == "memory":
            settings = settings.with_n_ctx(min(settings.n_ctx, settings.fit_ctx, network.n_ctx_train))
        facts = tuner_of(device).facts()
        shortest = MemoryPlan(network, facts, settings)
        draft = draft_plan(shortest)
        room = room_on(device, self._free_when_alone)
        if spare_bytes(shortest, draft, room, with_margin=True) >= wanted:
            return wanted
        is_too_large = spare_bytes(shortest, draft, room, with_margin=False) < 0
        may_offload = facts.hardware.discrete and devices.placement.is_automatic(facts)
        return wanted if is_too_large and may_offload else 0

    def make_room(self, devices: Devices, memory_plan: MemoryPlan) -> None:
        needed = _bytes_to_load(memory_plan, devices.device)
        room = room_on(devices.device, self._free_when_alone)
        lacking = Bytes()
        for plan, target in zip(memory_plan.per_device, margins(memory_plan, room), strict=True):
            device = device_of(plan.network, devices.device)
            free = self._free_when_alone(device)
            if not plan.shard.is_host:  # No model leaves for one that would not fit anyway.
                require_room(device, plan, plan.unloaded_bytes, devices.placement.how_to_fit(plan.facts), free)
            margin = target if memory_plan.settings.fit_target else _MARGIN_BYTES
            memory = memory_of(device)
            lacking[memory] = needed[memory] + margin + self._held[memory] - free
        self._evict(+lacking)
