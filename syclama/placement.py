"""Where a model runs: on one device, divided among cards and the CPU, or sharded across ranks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, cast

from gguf_io import GGUFFile
from host_os import HAS_RANKS
from sycl_backend import Backend, Device, DeviceFacts, Error, default_backend
from syclama.layers.network import AttentionState, Network
from syclama.models import declare_network
from syclama.notices import note
from syclama.options import AUTO_GPU_LAYERS, MAX_RANKS, PlacementOptions
from syclama.ranks import launch
from syclama.ranks.devices import device_for
from syclama.ranks.wire import RankId
from syclama.runtime.cards import Card, discrete_cards, open_cards, with_a_share
from syclama.runtime.layer_split import cuts_for, declare_on_cards
from syclama.runtime.offloaded_tensors import OffloadedTensors, expert_tensors, feed_forward_tensors, with_overrides
from syclama.runtime.streaming.policy import StreamingPolicy
from syclama.weights.shard import Indivisible, Offload, Shard

Split = Literal["none", "layer", "tensor", "context"]
RANK_SPLITS = ("tensor", "context")  # These need a process for each device.
_ALL_LAYERS = 1 << 30


@dataclass(frozen=True)
class Placement:
    """The user's `PlacementOptions`, checked against each other. It opens no device by itself."""

    devices: tuple[str | Device, ...] = ()
    threads: int | None = None
    split: Split = "none"
    n_ranks: int = 1  # Each rank is a process with one device.
    gpu_layers: int | None = None  # This is -ngl N: the last N layers run on the device, and the others on the CPU.
    cpu_moe_layers: int = 0  # This is --n-cpu-moe N: the experts of the first N layers stay on the CPU.
    cpu_ffn_layers: int = 0  # This is --n-cpu-ffn N: so do the dense feed-forward weights of the first N layers.
    tensor_overrides: tuple[str, ...] = ()  # Each is one PATTERN=BUFFER_TYPE of -ot. They go before the two above.
    backend: Backend = field(default_factory=default_backend)
    fit: bool = False  # This is --fit: syclama.fitting may place the model, unless the fields above do.
    tensor_split: tuple[float, ...] = ()  # This is -ts. Without it, the cards' shares follow their free memory.
    may_add_cards: bool = False  # The user has left it open on which devices the model runs.
    absent_cards: tuple[DeviceFacts, ...] = ()  # A plan is made for these, in place of the machine's own.
    streaming: StreamingPolicy = field(default_factory=StreamingPolicy)

    @classmethod
    def from_options(cls, options: PlacementOptions) -> "Placement":
        devices: tuple[str | Device, ...] = ()
        if isinstance(options.device, Device):
            devices = (options.device,)
        elif options.device is not None:
            devices = tuple(re.split("[,/]", str(options.device)))
        # As in llama.cpp, shares that are all 0 stand for the default.
        shares = tuple(map(float, options.tensor_split)) if options.tensor_split and any(options.tensor_split) else ()
        split = _split_of(options, len(devices), shares)
        n_ranks = _count_ranks(options, split, len(devices))
        if options.split_mode == "none":
            devices = _main_device(devices, options.main_gpu)
        elif options.main_gpu:
            note("-mg is ignored: it chooses the card only with -sm none")
        cpu_moe_layers = _ALL_LAYERS if options.cpu_moe else options.n_cpu_moe
        return cls(
            devices,
            options.threads,
            split,
            n_ranks,
            options.n_gpu_layers,
            cpu_moe_layers,
            cpu_ffn_layers=options.n_cpu_ffn,
            tensor_overrides=options.override_tensor or (),
            fit=options.fit,
            streaming=StreamingPolicy.from_options(options),
            tensor_split=shares if split == "layer" else (),
            may_add_cards=not devices and split == "none" and not options.split_mode,
        )

    def is_automatic(self, facts: DeviceFacts) -> bool:
        """Whether fitting chooses what stays in host memory. Only a discrete card gains from that."""
        return self.fit and facts.hardware.discrete and self.n_ranks == 1 and not self._given_flags()

    def _given_flags(self) -> list[str]:
        """List the flags with which the user has placed weights."""
        is_given = {
            "-ngl": self.gpu_layers not in (None, AUTO_GPU_LAYERS),
            "-cmoe" if self.cpu_moe_layers == _ALL_LAYERS else "-ncmoe": bool(self.cpu_moe_layers),
            "-ncffn": bool(self.cpu_ffn_layers),
            "-ot": bool(self.tensor_overrides),
        }
        return [flag for flag in is_given if is_given[flag]]

    def how_to_fit(self, facts: DeviceFacts) -> str:
        """Say how to turn fitting on, where the user's flags have turned it off and it could help."""
        obstacles = self._given_flags()
        if not self.fit:
            obstacles.append("--fit off")
        if not obstacles or not facts.hardware.discrete or self.n_ranks > 1:
            return ""
        return f"without {' and '.join(obstacles)}, syclama keeps in host memory what the card has no room for"

    def flags(self, n_layers: int) -> list[str]:
        """Return the words that ask for this placement of a model's layers. They have -ngl, which turns fitting off."""
        has_count = self.gpu_layers is not None and 0 <= self.gpu_layers < n_layers
        words = ["-ngl", str(self.gpu_layers if has_count else n_layers)]
        if self.may_add_cards and self.devices:
            words += ["-dev", ",".join(map(str, self.devices))]
        if self.tensor_split:
            words += ["-ts", ",".join(f"{share:g}" for share in self.tensor_split)]
        if self.cpu_moe_layers:
            words += ["-ncmoe", str(min(self.cpu_moe_layers, n_layers))]
        if self.cpu_ffn_layers:
            words += ["-ncffn", str(min(self.cpu_ffn_layers, n_layers))]
        if self.tensor_overrides:
            words += ["-ot", ",".join(self.tensor_overrides)]
        return words

    @property
    def names(self) -> tuple[str | Device, ...]:
        """The devices to open. With none, the best one is taken. As in llama.cpp, `-ngl 0` means the CPU."""
        if not self.devices and self.gpu_layers == 0:
            return ("cpu",)
        if not self.devices and self.split == "layer":
            return discrete_cards(self.backend)
        return self.devices

    @cached_property
    def cards(self) -> list[Card]:
        """The devices that get layers under `-sm layer`, in the order of their layers."""
        if self.absent_cards:
            return [Card(facts) for facts in with_a_share(self.absent_cards, self.tensor_split)]
        if not self.devices and self.gpu_layers == 0:
            return open_cards(self.backend, self.names, self.threads)
        return open_cards(self.backend, with_a_share(self.names or (None,), self.tensor_split), self.threads)

    @property
    def n_cards(self) -> int:
        """The number of devices of this process that get layers, apart from the CPU as their host."""
        return len(self.cards) if self.split == "layer" else 1

    @property
    def chooses_split(self) -> bool:
        """Whether several cards divide the layers, and the user has not said how."""
        return self.n_cards > 1 and not self.tensor_split

    def over_all_cards(self) -> "Placement | None":
        """Return this placement with its layers divided among all cards, if there are several and the user allows it.

        The best card comes last, so that it is still the one with the output layer.
        """
        if not self.may_add_cards or self.split != "none":
            return None
        labels = discrete_cards(self.backend)
        return replace(self, devices=labels[::-1], split="layer") if len(labels) > 1 else None

    def on_absent_cards(self, cards: tuple[DeviceFacts, ...]) -> "Placement":
        """Return the placement for a plan on cards that need not be here. Several count as they would in `-dev`."""
        split = "layer" if len(cards) > 1 and self.may_add_cards else self.split
        return replace(self, split=split, absent_cards=cards, may_add_cards=False)

    def absent_card_at(self, rank: int) -> DeviceFacts:
        """Return the card that `device_at` would open, if it were here."""
        if self.split == "layer":
            return self.cards[-1].facts
        return self.absent_cards[rank % len(self.absent_cards)]

    def device_at(self, rank_id: RankId) -> Device:
        """Open a rank's device. Of cards that divide the layers, it is the last."""
        if self.split == "layer":
            device = self.cards[-1].device
            assert device
            return device
        return device_for(self.backend, rank_id, self.names, self.threads)

    def shard_for(self, file: GGUFFile, facts: DeviceFacts, rank: int = 0, is_repeat: bool = False) -> Network:
        """Declare the part of the model that `rank` holds on a device like `facts`. Its `host` is the CPU's part.

        If this `is_repeat`, the user has already been told of the options that change nothing.
        """
        whole = declare_network(file, facts)
        offload = self.offload_of(whole)
        if rank == 0 and not is_repeat:
            self.note_unused(whole, facts, offload)
        if self.n_ranks > 1:
            if offload:
                raise Error("-ngl, --cpu-moe, --n-cpu-ffn and -ot cannot be combined with several ranks")
            return self._shard_of_rank(file, facts, rank)
        if self.n_cards > 1:
            shares = [share for share in self.tensor_split if share] or [card.free_bytes() + 1 for card in self.cards]
            network = declare_on_cards(file, self.cards, cuts_for(whole, offload.n_layers, shares), offload)
        else:
            network = declare_network(file, facts, Shard(offload=offload)) if offload else whole
        if offload:
            host_facts = self._host_facts(network)
            network.host = declare_network(file, host_facts, Shard(offload=offload, is_host=True))
            self.streaming.apply(network)
        return network

    def _host_facts(self, network: Network) -> DeviceFacts:
        """A card's driver pins no more in one piece than it allocates, so the host cuts its matrices as a card does."""
        facts = self.backend.host_facts(self.threads)
        devices = [facts, *(card.weights.facts for card in network.per_device)]
        return facts.with_hardware(max_allocation_bytes=min(each.hardware.max_allocation_bytes for each in devices))

    def offload_of(self, whole: Network) -> Offload:
        """Return the layers and the tensors that the user has put on the CPU."""
        n_layers = len(whole.states)
        n_cpu_layers = 0
        if self.gpu_layers and 0 < self.gpu_layers < n_layers:
            n_cpu_layers = n_layers - self.gpu_layers
        most = most_cpu_layers(whole)
        if n_cpu_layers > most:
            if _shared_layers(whole):
                harm = "separate layers that share a cache"
            else:
                harm = "leave the device no attention or recurrent layer, and it needs one"
            raise Error(f"-ngl {self.gpu_layers} would {harm}; use -ngl {n_layers - most} or more")
        return Offload(n_cpu_layers, self._offloaded_tensors(whole, n_cpu_layers).names)

    def _offloaded_tensors(self, whole: Network, n_cpu_layers: int) -> OffloadedTensors:
        by_count = expert_tensors(whole, self.cpu_moe_layers) | feed_forward_tensors(whole, self.cpu_ffn_layers)
        return with_overrides(whole, self.tensor_overrides, by_count, n_cpu_layers)

    def note_unused(self, whole: Network, facts: DeviceFacts, offload: Offload) -> None:
        """Tell the user of each option that changes nothing for this model and device."""
        if self.cpu_moe_layers and not expert_tensors(whole, self.cpu_moe_layers):
            flag = "--cpu-moe" if self.cpu_moe_layers == _ALL_LAYERS else f"--n-cpu-moe {self.cpu_moe_layers}"
            if whole.experts:
                note(f"{flag} is ignored: this model's experts begin in a later layer; raise it")
            else:
                note(f"{flag} is ignored: this model has no experts; --n-cpu-ffn N is the flag for dense models")
        if self.cpu_ffn_layers and not feed_forward_tensors(whole, self.cpu_ffn_layers):
            remedy = "--n-cpu-moe N is the flag for experts" if whole.experts else "raise it"
            note(f"--n-cpu-ffn {self.cpu_ffn_layers} is ignored: those layers have no dense feed-forward; {remedy}")
        for notice in self._offloaded_tensors(whole, offload.n_layers).notices:
            note(notice)
        if facts.hardware.kind == "cpu":
            return
        name = facts.hardware.name
        if self.gpu_layers == 0:
            note(f"-ngl 0 is ignored: all layers run on {name}, which was named; use -dev cpu for the CPU")
        if self.threads is not None and self.threads > 0 and not offload and not self.is_automatic(facts):
            note(f"-t is ignored: it sets the threads of the CPU's kernels, and all layers run on {name}")

    def _shard_of_rank(self, file: GGUFFile, facts: DeviceFacts, rank: int) -> Network:
        split = cast(Literal["tensor", "context"], self.split)

        def divides(n_ranks: int) -> bool:
            try:
                declare_network(file, facts, Shard(split, 0, n_ranks))
            except Indivisible:
                return False
            return True

        try:
            return declare_network(file, facts, Shard(split, rank, self.n_ranks))
        except Indivisible as obstacle:
            counts = ", ".join(str(n_ranks) for n_ranks in range(2, MAX_RANKS + 1) if divides(n_ranks))
            advice = f"the rank counts that work are {counts}" if counts else "no count of ranks above 1 works"
            raise Error(f"{file.path}: {obstacle}; {advice}, and -sm context takes any") from None


def _split_of(options: PlacementOptions, n_devices: int, shares: Sequence[float]) -> Split:
    """Return the split mode that the options name or imply."""
    if options.split_mode:
        split = cast(Split, options.split_mode)
    elif options.ranks:
        split = "tensor"
    else:
        split = "layer" if n_devices > 1 or shares else "none"
    if split in RANK_SPLITS and len(set(shares)) > 1:
        raise Error(f"with -sm {split} all devices take equal shares; leave -ts out, or use -sm layer")
    if split == "none" and len(shares) > 1:
        note("-ts is ignored: -sm none uses one device")
    return split


def _count_ranks(options: PlacementOptions, split: Split, n_devices: int) -> int:
    if split not in RANK_SPLITS:
        if options.ranks and options.ranks > 1:
            raise Error(f"{options.ranks} ranks need -sm tensor or -sm context")
        return 1
    n_ranks = options.ranks or max(n_devices, 1)
    if (n_ranks > 1 or not options.ranks) and not HAS_RANKS:
        raise Error("several ranks need Linux, since oneCCL does; use -sm layer, -ngl or --cpu-moe, or WSL2")
    if n_devices > 1 and n_ranks != n_devices:
        raise Error(f"--ranks {n_ranks} does not suit the {n_devices} devices of -dev")
    if not options.ranks and n_ranks == 1 and launch.mpi_size() == 1:
        raise Error(f"-sm {split} needs several ranks: name devices with -dev A,B, or use --ranks N or mpiexec")
    return n_ranks


def _main_device(devices: tuple[str | Device, ...], index: int) -> tuple[str | Device, ...]:
    """Return the one device of `-sm none`. `index` counts among `devices`, or else among all that the machine has."""
    if not devices:
        return (f"SYCL{index}",) if index else ()
    if index >= len(devices):
        raise Error(f"-mg {index} is past the end of -dev; the first device is 0")
    return (devices[index],)


def most_cpu_layers(network: Network) -> int:
    """Return how many of the first layers the CPU can run for a card."""
    return min([*_shared_layers(network), network.last_stateful_layer])


def _shared_layers(network: Network) -> list[int]:
    """List the layers whose cache a later layer reads."""
    attention_states = [state for state in network.states if isinstance(state, AttentionState)]
    return [state.kv_source_layer for state in attention_states if state.kv_source_layer is not None]
