"""Running every combination of the flags. All that share a test take turns, so that a noisy spell hits them alike."""

import argparse
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from bench.speed import rows, synthetic
from bench.speed.contender import Contender, Ours, Test
from bench.speed.peer import Peer, PeerModel, settings_for
from gguf_io import GGUFFile
from sycl_backend import Device, default_backend, open_device
from sycl_backend.profile import Profile
from syclama.cli.console import say
from syclama.cli.progress import progress
from syclama.cli.summary import explain
from syclama.devices import Devices
from syclama.files import open_model_file
from syclama.layers.network import AttentionState, Network
from syclama.options import PlacementOptions
from syclama.placement import Placement
from syclama.runtime.fit import plan_memory
from syclama.runtime.model_settings import require_generation
from syclama.runtime.settings import ContextSettings

_SETTLE_SECONDS = 0.05  # for the last contender's threads to stop spinning


@dataclass(frozen=True)
class _Loaded:
    name: str
    network: Network
    devices: Devices
    peer: PeerModel | None


def _tests(arguments: argparse.Namespace) -> list[Test]:
    sizes = [*((n, 0) for n in arguments.n_prompt), *((0, n) for n in arguments.n_gen), *(arguments.pg or [])]
    return [Test(*size, depth) for depth in arguments.n_depth for size in sizes if any(size)]  # type: ignore[call-arg]


def _open(name: str, repository: bool, folder: Path) -> GGUFFile:
    if name.lower().startswith(synthetic.PREFIX):
        return open_model_file(synthetic.build(name, folder))
    with progress() as report:
        return open_model_file(name, repository, report)


def _placement(arguments: argparse.Namespace, device: str | None, threads: int | None, layers: int | None) -> Placement:
    swept = {"device": None if device == "auto" else device, "threads": threads, "n_gpu_layers": layers}
    keywords = PlacementOptions.known_keywords(vars(arguments)) | swept
    return Placement.from_options(PlacementOptions.from_keywords(keywords))


def measure_all(arguments: argparse.Namespace) -> Iterator[rows.Row]:
    sources = [*((name, False) for name in arguments.model or []), *((name, True) for name in arguments.hf_repo or [])]
    with tempfile.TemporaryDirectory(prefix="syclama-bench-", ignore_cleanup_errors=True) as folder:
        axes = product(arguments.device, arguments.threads, arguments.n_gpu_layers)
        # Under mpiexec, only rank 0 gets past this.
        opened = [Devices(_placement(arguments, *axis)) for axis in axes]
        files = {name: _open(name, repository, Path(folder)) for name, repository in sources}
        for (name, file), devices in product(files.items(), opened):
            if arguments.profile:
                devices.device = default_backend().create_device(
                    devices.device.handle, devices.device.facts, profile=Profile()
                )
            require_generation(network := devices.describe(file))
            devices.upload(network)
            rewinds = all(isinstance(state, AttentionState) and not state.window for state in network.states if state)
            peer = PeerModel(file.path, rewinds, arguments.verbose) if arguments.peer else None
            loaded = _Loaded(name, network, devices, peer)
            for n_batch, n_ubatch, test in product(arguments.batch_size, arguments.ubatch_size, _tests(arguments)):
                yield from _measure(arguments, loaded, test, n_batch, n_ubatch)


def _measure(
    arguments: argparse.Namespace, loaded: _Loaded, test: Test, n_batch: int, n_ubatch: int
) -> Iterator[rows.Row]:
    device, network = loaded.devices.device, loaded.network
    caches: list[tuple[str, str]] = [(name, name) for name in arguments.cache_type or []]
    caches = caches or list(product(arguments.cache_type_k, arguments.cache_type_v))
    ours: dict[Ours, tuple[str, str]] = {}
    for cache, kv_exact, attn in product(caches, arguments.kv_exact, arguments.attn):
        context_settings = ContextSettings.parse(
            n_ctx=test.n_ctx,
            type_k=cache[0],
            type_v=cache[1],
            n_ubatch=min(n_batch, n_ubatch),
            attn=attn,
            workspace_mib=arguments.attn_workspace,
            rotate_kv=not arguments.no_kv_rotate,
            kv_exact=kv_exact,
        )
        with progress() as report:
            memory_plan = plan_memory(device, network, context_settings, report)
        ours[Ours(test, loaded.devices.executor(memory_plan))] = cache
    peers = {}
    if loaded.peer:
        threads = open_device("cpu", device.facts.hardware.compute_units).hardware.compute_units
        settings = dict.fromkeys(setting for cache in (*caches, ("f16", "f16")) for setting in settings_for(*cache))
        peers = {s: Peer(test, loaded.peer, network.n_vocab, s, threads, n_batch, n_ubatch) for s in settings}

    time.sleep(arguments.delay)
    profiles = _take_turns(arguments, [*ours, *peers.values()], device, f"{loaded.name}: {test}")
    for contender, cache in ours.items():
        row = rows.row(contender, loaded.name, n_batch, n_ubatch, loaded.devices.placement)
        for role, types in zip(rows.PEER_ROLES, (cache, ("f16", "f16")), strict=True) if peers else ():
            row |= rows.peer_fields(role, contender, [peers[setting] for setting in settings_for(*types)])
        yield row
        if arguments.verbose:
            explain(contender.executor)
        if arguments.profile:
            _print_profile(f"{test}, {'/'.join(cache)} cache, --attn {row['attn']}", contender, profiles[contender])


def _take_turns(
    arguments: argparse.Namespace, contenders: list[Contender], device: Device, title: str
) -> dict[Contender, Profile]:
    profiles = {contender: Profile() for contender in contenders}
    for round_ in range(arguments.repetitions + 1):
        if arguments.progress:
            say(f"{title}: " + (f"run {round_} of {arguments.repetitions}" if round_ else "preparing"))
        for contender in contenders:
            if not round_:
                contender.prepare(not arguments.no_warmup)
                continue
            if arguments.profile:
                device.profile = profiles[contender]
            time.sleep(_SETTLE_SECONDS)
            contender.time_once()
    if arguments.profile:
        device.profile = Profile()
    return profiles


def _print_profile(title: str, contender: Contender, profile: Profile) -> None:
    total, runs = sum(contender.samples), len(contender.samples)
    parts = [*Counter(profile.seconds).most_common(), ("host, between launches", total - sum(profile.seconds.values()))]
    say(f"profile of {title}: {1e3 * total / runs:.1f} ms and {profile.launches // runs} launches a run")
    say("\n".join(f"  {name:<26}{1e3 * seconds / runs:>10.2f} ms {seconds / total:>6.1%}" for name, seconds in parts))
