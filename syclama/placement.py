"""Where a model runs: on one device, on a card with some layers or tensors on the CPU, or sharded across ranks."""

import re
from dataclasses import dataclass, field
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
from syclama.runtime.offloaded_tensors import OffloadedTensors, expert_tensors, feed_forward_tensors, with_overrides
from syclama.weights.shard import Indivisible, Offload, Shard

Split = Literal["none", "tensor", "context"]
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

    @classmethod
    def from_options(cls, options: PlacementOptions) -> "Placement":
        devices: tuple[str | Device, ...] = ()
        if isinstance(options.device, Device):
            devices = (options.device,)
        elif options.device is not None:
            devices = tuple(re.split("[,/]", str(options.device)))
        split = cast(Split, options.split_mode or ("tensor" if options.ranks else "none"))
        n_ranks = options.ranks or max(len(devices), 1)
        splits_without_ranks_flag = split != "none" and not options.ranks
        if (n_ranks > 1 or splits_without_ranks_flag) and not HAS_RANKS:
            raise Error("several ranks need Linux, since oneCCL does; use one device, with -ngl or --cpu-moe, or WSL2")
        if len(devices) > 1 and n_ranks != len(devices):
            raise Error(f"--ranks {n_ranks} does not suit the {len(devices)} devices of -dev")
        if n_ranks > 1 and split == "none":
            raise Error(f"{n_ranks} devices or ranks need -sm tensor or -sm context")
        if splits_without_ranks_flag and n_ranks == 1 and launch.mpi_size() == 1:
            raise Error(f"-sm {split} needs several ranks: name devices with -dev A,B, or use --ranks N or mpiexec")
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
        return self.devices

    def device_at(self, rank_id: RankId) -> Device:
        return device_for(self.backend, rank_id, self.names, self.threads)

    def shard_for(self, file: GGUFFile, facts: DeviceFacts, rank: int = 0) -> Network:
        """Declare the part of the model that `rank` holds on a device like `facts`. Its `host` is the CPU's part."""
        whole = declare_network(file, facts)
        offload = self.offload_of(whole)
        if rank == 0:
            self.note_unused(whole, facts, offload)
        if self.n_ranks > 1:
            if offload:
                raise Error("-ngl, --cpu-moe, --n-cpu-ffn and -ot cannot be combined with several ranks")
            return self._shard_of_rank(file, facts, rank)
        if not offload:
            return whole
        network = declare_network(file, facts, Shard(offload=offload))
        host_facts = self.backend.host_facts(self.threads)
        network.host = declare_network(file, host_facts, Shard(offload=offload, is_host=True))
        return network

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
        def divides(n_ranks: int) -> bool:
            try:
                declare_network(file, facts, Shard(self.split, 0, n_ranks))
            except Indivisible:
                return False
            return True

        try:
            return declare_network(file, facts, Shard(self.split, rank, self.n_ranks))
        except Indivisible as obstacle:
            counts = ", ".join(str(n_ranks) for n_ranks in range(2, MAX_RANKS + 1) if divides(n_ranks))
            advice = f"the rank counts that work are {counts}" if counts else "no count of ranks above 1 works"
            raise Error(f"{file.path}: {obstacle}; {advice}, and -sm context takes any") from None


def most_cpu_layers(network: Network) -> int:
    """Return how many of the first layers the CPU can run for a card."""
    return min([*_shared_layers(network), network.last_stateful_layer])


def _shared_layers(network: Network) -> list[int]:
    """List the layers whose cache a later layer reads."""
    attention_states = [state for state in network.states if isinstance(state, AttentionState)]
    return [state.kv_source_layer for state in attention_states if state.kv_source_layer is not None]
