"""The open devices on which a model runs. Weights are loaded onto them, and contexts are allocated there.

The user's `Placement` names one of three arrangements. The whole model may be on one device. It may be divided among
several cards and the CPU, whose parts are then a network's `earlier_cards` and its `host`. Or it is sharded across
several processes, the ranks. This process is then rank 0, which starts the others and tells them to do as it does.
"""

from dataclasses import replace

from gguf_io import GGUFFile
from graphs.tuning import tuner_of
from sycl_backend.errors import OutOfMemory
from syclama.fitting import Together, alone, choose
from syclama.layers.network import Network
from syclama.placement import RANK_SPLITS, Placement
from syclama.ranks import launch
from syclama.ranks.follower import follow
from syclama.ranks.group import LeaderExecutor, RankGroup
from syclama.ranks.wire import RankId
from syclama.runtime.encoder import EncoderPlan, EncoderRunner
from syclama.runtime.executor import ModelExecutor
from syclama.runtime.first_run import checked, checked_encoder
from syclama.runtime.fit import require_room, room_on
from syclama.runtime.layer_split import describe_card
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.residency import leave_room_for_contexts
from syclama.runtime.room import Room
from syclama.runtime.settings import ContextSettings
from syclama.runtime.stages import device_of
from syclama.runtime.streaming.pinning import pinned_weights
from syclama.weights.adjusted import AdjustedFile


class Neighbours:
    """The other models on a model's devices. By default none of them gives way, and a `ModelPool` changes that."""

    def room(self, devices: "Devices", network: Network, settings: ContextSettings) -> Room:
        """Return the memory that the model may be fitted into."""
        return room_on(devices.device)

    def make_room(self, devices: "Devices", memory_plan: MemoryPlan) -> None:
        """Free as much of that memory as the plan needs."""


class Devices:
    """Opens this process's device. Under `mpiexec`, every rank but 0 stays in the constructor and serves rank 0."""

    def __init__(self, placement: Placement) -> None:
        self._group: RankGroup | None = None
        self.rank_id = RankId(rank=0, size=placement.n_ranks, local_rank=0, local_size=placement.n_ranks)
        if placement.split in RANK_SPLITS and launch.mpi_size() > 1:
            self.rank_id, connections = launch.meet_through_mpi()
            if self.rank_id.rank:
                follow(self.rank_id, *connections)  # It never returns.
            placement = replace(placement, n_ranks=self.rank_id.size)
            # The group is made at once, since it dismisses the other ranks when this process ends.
            self._group = RankGroup(self.rank_id, connections)
        self.placement = placement
        self.device = placement.device_at(self.rank_id)
        self.descriptions = [self.device.hardware.describe()]  # These name each device in use for the user.
        self._handles: dict[int, int] = {}  # It maps a network's `id` to the number by which other ranks know it.

    @property
    def group(self) -> RankGroup:
        """The other ranks. They are started only now, after the model's file has been checked."""
        if self._group is None:
            connections, children = zip(*launch.start_followers(self.rank_id.size), strict=True)
            self._group = RankGroup(self.rank_id, list(connections), children)
        return self._group

    def describe(self, file: GGUFFile) -> Network:
        """Declare this rank's part of a model, without reading its weights."""
        return self.placement.shard_for(file, self.device.facts)

    def fit(
        self, network: Network, settings: ContextSettings, together: Together = alone, room: Room | None = None
    ) -> tuple[Network, ContextSettings]:
        """Place a model that is still to load so that such a context fits, if the user has left that to syclama.

        Return the model as it is then declared, and the context's settings with all that was chosen for them.
        """
        if network.weights.is_loaded:
            return network, settings
        facts = tuner_of(self.device).facts()
        fit = choose(self.placement, network, facts, settings, room or room_on(self.device), together)
        if fit.shortage:
            raise OutOfMemory(f"not enough memory: {fit.shortage}")
        if fit.network is not network:
            self.placement = fit.placement
        return fit.network, fit.settings

    def upload(self, network: Network) -> None:
        """Load the weights before any context is planned, unless that has been done."""
        for stage in network.per_device:
            leave_room_for_contexts(stage.weights, device_of(stage, self.device))
        self._upload(network)

    def _upload(self, network: Network) -> None:
        """Have each rank and device load its own shard of the weights, unless that has been done."""
        if network.weights.is_loaded:
            return
        has_ranks = self.rank_id.size > 1
        if has_ranks:
            self._tell_ranks_to_load(network)
        cards = {card: device_of(card, self.device) for card in (network, *network.earlier_cards)}
        for card, device in cards.items():
            card.weights.upload(device)
        self.descriptions = [describe_card(card) for card in (*network.earlier_cards, network)]
        if network.host:
            pinned = [(device, pinned_weights(card, network.host)) for card, device in cards.items()]
            network.host.weights.upload(device_of(network.host, self.device), pinned)
            self.descriptions.append(f"with {network.host.weights.facts.hardware.describe()}")
        if has_ranks:
            self.descriptions[1:] = self.group.gather_replies()

    def executor(self, memory_plan: MemoryPlan) -> ModelExecutor:
        """Allocate a context for a model whose weights are loaded. At its first use on a card, check it first."""
        memory_plan = checked(self.device, memory_plan)
        if self.rank_id.size == 1:
            return ModelExecutor(self.device, memory_plan)
        return LeaderExecutor(self.device, memory_plan, self.group, self._handles[id(memory_plan.network)])

    def upload_for(self, memory_plan: MemoryPlan) -> None:
        """Load the weights that a plan needs, if they fit beside its context."""
        advice = "" if memory_plan.network.weights.is_loaded else self.placement.how_to_fit(memory_plan.facts)
        for plan in (*memory_plan.earlier_cards, memory_plan):
            require_room(device_of(plan.network, self.device), plan, plan.unloaded_bytes, advice)
        self._upload(memory_plan.network)
        if memory_plan.head:  # A draft head for speculative decoding runs on rank 0 alone.
            memory_plan.head.network.weights.upload(self.device)
        # Loading borrows some memory, which a card may no longer have once the context is allocated.
        if (image_plan := memory_plan.own_image_plan) and not image_plan.encoder.weights.is_loaded:
            image_plan.encoder.weights.upload(self.device)

    def load(self, memory_plan: MemoryPlan) -> ModelExecutor:
        """Load the weights and allocate the context, if both fit."""
        self.upload_for(memory_plan)
        if memory_plan.own_image_plan:  # The check needs the room that the context is about to take.
            checked_encoder(self.device, memory_plan.own_image_plan)
        executor = self.executor(memory_plan)
        if planned := memory_plan.settings.image_plan:
            device = self.device if memory_plan.own_image_plan else self.placement.backend.host(planned.facts)
            # The new plan takes as many bytes, with the kernels that the tuner has chosen since.
            facts = tuner_of(device).facts()
            executor.image_encoder = EncoderRunner(device, EncoderPlan(planned.encoder, facts, planned.max_tokens))
        return executor

    def close(self) -> None:
        """Dismiss the other ranks."""
        if self._group is not None:
            self._group.close()

    def __str__(self) -> str:
        text = ", ".join(self.descriptions)
        return f"{text}, split by {self.placement.split}" if self.rank_id.size > 1 else text

    def _tell_ranks_to_load(self, network: Network) -> None:
        handle = self.group.handle_for(network)
        self._handles[id(network)] = handle
        file = network.weights.file
        keywords = file.keywords if isinstance(file, AdjustedFile) else {}
        path = str(file.path.absolute())
        placement = self.placement
        self.group.broadcast("model", handle, path, keywords, placement.split, placement.names, placement.threads)
