"""Laying a model out over devices: on one, on a card with the CPU's help, or across ranks."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from gguf_io import GGUFFile
from host_os import HAS_RANKS
from sycl_backend import Backend, Device, DeviceFacts, Error, default_backend
from syclama import options
from syclama.layers.network import AttentionState, Network
from syclama.models import declare_network
from syclama.notices import note
from syclama.options import ALL_LAYERS, MAX_RANKS
from syclama.ranks import launch
from syclama.ranks.devices import device_for
from syclama.ranks.follower import follow
from syclama.ranks.group import LeaderExecutor, RankGroup
from syclama.ranks.wire import RankId
from syclama.runtime.executor import ModelExecutor
from syclama.runtime.fit import require_room
from syclama.runtime.memory_plan import MemoryPlan
from syclama.weights.adjusted import AdjustedFile
from syclama.weights.shard import Indivisible, Offload, Shard


def _has_experts(network: Network, n_layers: int) -> bool:
    """Whether any of the first `n_layers` layers is a mixture of experts."""
    layers = tuple(f"blk.{layer}." for layer in range(n_layers))
    return any("_exps." in name and name.startswith(layers) for name in network.weights.file.tensors)


@dataclass(frozen=True)
class Placement:
    """What `PlacementOptions` ask for."""

    devices: tuple[str | Device, ...] = ()
    threads: int | None = None
    split: Literal["none", "tensor", "context"] = "none"
    n_ranks: int = 1
    gpu_layers: int | None = None
    cpu_mixtures: int = 0
    backend: Backend = field(default_factory=default_backend)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Placement":
        asked = options.checked(options.PlacementOptions, given)
        device, ranks = asked["device"], asked["ranks"]
        devices = () if device is None else (device,) if isinstance(device, Device) else re.split("[,/]", str(device))
        split = asked["split_mode"] or ("tensor" if ranks else "none")
        n_ranks = ranks or max(len(devices), 1)
        if (n_ranks > 1 or (split != "none" and not ranks)) and not HAS_RANKS:
            raise Error("several ranks need Linux, since oneCCL does; use one device, with -ngl or --cpu-moe, or WSL2")
        if len(devices) > 1 and n_ranks != len(devices):
            raise Error(f"--ranks {n_ranks} does not suit the {len(devices)} devices of -dev")
        if n_ranks > 1 and split == "none":
            raise Error(f"{n_ranks} devices or ranks need -sm tensor or -sm context")
        if split != "none" and n_ranks == 1 and not ranks and launch.mpi_size() == 1:
            raise Error(f"-sm {split} needs several ranks: name devices with -dev A,B, or use --ranks N or mpiexec")
        cpu_mixtures = ALL_LAYERS if asked["cpu_moe"] else asked["n_cpu_moe"]
        return cls(tuple(devices), asked["threads"], split, n_ranks, asked["n_gpu_layers"], cpu_mixtures)  # type: ignore[arg-type]

    @property
    def names(self) -> tuple[str | Device, ...]:
        return self.devices or (("cpu",) if self.gpu_layers == 0 else ())

    def device_at(self, rank_id: RankId) -> Device:
        return device_for(self.backend, rank_id, self.names, self.threads)

    def shard_for(self, file: GGUFFile, facts: DeviceFacts, rank: int = 0) -> Network:
        """The share of the model that `rank` holds on a device like `facts`."""
        whole = declare_network(file, facts)
        offload = self._offload(whole)
        if rank == 0:
            self._note_unused(whole, facts, offload)
        if self.n_ranks > 1:
            if any(offload):
                raise Error("-ngl and --cpu-moe cannot be combined with several ranks")
            return self._divided(file, facts, rank)
        if not any(offload):
            return whole
        network = declare_network(file, facts, Shard(offload=offload))
        network.host = declare_network(
            file, self.backend.host_facts(self.threads), Shard(offload=offload, is_host=True)
        )
        return network

    def _offload(self, whole: Network) -> Offload:
        total, asked = len(whole.states), self.gpu_layers
        n_layers = total - asked if asked and 0 < asked < total else 0
        lenders = [
            s.kv_source_layer for s in whole.states if isinstance(s, AttentionState) and s.kv_source_layer is not None
        ]
        if n_layers > (most := min([*lenders, whole.last_stateful_layer])):
            harm = "part layers that share a cache" if lenders else "leave the device no layer in which tokens meet"
            raise Error(f"-ngl {asked} would {harm}; use -ngl {total - most} or more")
        n_moe_layers = min(self.cpu_mixtures, total)
        return Offload(n_layers, n_moe_layers if _has_experts(whole, n_moe_layers) else 0)

    def _note_unused(self, whole: Network, facts: DeviceFacts, offload: Offload) -> None:
        """Tell the user of each option that changes nothing for this model and device."""
        if self.cpu_mixtures and not offload.n_moe_layers:
            flag = "--cpu-moe" if self.cpu_mixtures == ALL_LAYERS else f"--n-cpu-moe {self.cpu_mixtures}"
            if _has_experts(whole, len(whole.layers)):
                note(f"{flag} is ignored: this model's experts begin in a later layer; raise it")
            else:
                note(f"{flag} is ignored: this model has no experts; -ngl N keeps whole layers on the CPU")
        if facts.hardware.kind == "cpu":
            return
        if self.gpu_layers == 0:
            note(
                f"-ngl 0 is ignored: all layers run on {facts.hardware.name}, which was named; use -dev cpu for the CPU"
            )
        if self.threads is not None and self.threads > 0 and not any(offload):
            note(
                f"-t is ignored: it sets the threads of the CPU's kernels, and all layers run on {facts.hardware.name}"
            )

    def _divided(self, file: GGUFFile, facts: DeviceFacts, rank: int) -> Network:
        def divides(size: int) -> bool:
            try:
                return bool(declare_network(file, facts, Shard(self.split, 0, size)))
            except Indivisible:
                return False

        try:
            return declare_network(file, facts, Shard(self.split, rank, self.n_ranks))
        except Indivisible as obstacle:
            counts = ", ".join(str(size) for size in range(2, MAX_RANKS + 1) if divides(size))
            advice = f"the rank counts that work are {counts}" if counts else "no count of ranks above 1 works"
            raise Error(f"{file.path}: {obstacle}; {advice}, and -sm context takes any") from None


class Devices:
    """The opened devices of a placement. Under `mpiexec`, only rank 0 returns from making it."""

    def __init__(self, placement: Placement) -> None:
        self._connections = None
        self.rank_id = RankId(0, placement.n_ranks, 0, placement.n_ranks)
        if placement.split != "none" and launch.mpi_size() > 1:
            self.rank_id, self._connections = launch.meet_through_mpi()
            if self.rank_id.rank:
                follow(self.rank_id, *self._connections)
            placement = replace(placement, n_ranks=self.rank_id.size)
            self.group  # noqa: B018 - from here on, the others must be dismissed when this process ends
        self.placement = placement
        self.device = placement.device_at(self.rank_id)
        self.descriptions = [self.device.hardware.describe()]
        self._models: dict[int, int] = {}

    @cached_property
    def group(self) -> RankGroup:
        if self._connections is not None:
            return RankGroup(self.rank_id, self._connections)
        connections, children = zip(*launch.start_followers(self.rank_id.size), strict=True)
        return RankGroup(self.rank_id, list(connections), children)

    def describe(self, file: GGUFFile) -> Network:
        return self.placement.shard_for(file, self.device.facts)

    def upload(self, network: Network) -> None:
        """Each rank and device loads its own share, once."""
        if network.weights.is_loaded:
            return
        if self.rank_id.size > 1:
            self._models[id(network)] = number = self.group.handle_for(network)
            file, placement = network.weights.file, self.placement
            named = str(file.path.absolute()), file.asked if isinstance(file, AdjustedFile) else {}
            self.group.broadcast("model", number, *named, placement.split, placement.names, placement.threads)
        network.weights.upload(self.device)
        if network.host:
            network.host.weights.upload(default_backend().host(network.host.weights.facts))
            self.descriptions[1:] = [f"with {network.host.weights.facts.hardware.describe()}"]
        if self.rank_id.size > 1:
            self.descriptions[1:] = self.group.gather_replies()

    def executor(self, memory_plan: MemoryPlan) -> ModelExecutor:
        if self.rank_id.size == 1:
            return ModelExecutor(self.device, memory_plan)
        return LeaderExecutor(self.device, memory_plan, self.group, self._models[id(memory_plan.network)])

    def load(self, memory_plan: MemoryPlan) -> ModelExecutor:
        """Load the weights and allocate the context, if both fit."""
        require_room(self.device, memory_plan, memory_plan.unloaded_bytes)
        self.upload(memory_plan.network)
        if memory_plan.head:
            memory_plan.head.network.weights.upload(self.device)
        return self.executor(memory_plan)

    def close(self) -> None:
        """Dismiss the other ranks."""
        if "group" in vars(self):
            self.group.close()

    def __str__(self) -> str:
        return ", ".join(self.descriptions) + (f", split by {self.placement.split}" if self.rank_id.size > 1 else "")
