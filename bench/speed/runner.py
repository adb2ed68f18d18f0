"""Measuring every combination of syclama-bench's flags.

All contexts that run the same test take turns, one run each per round, so that a noisy moment affects them alike.
"""

import argparse
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from bench.speed import rows, synthetic
from bench.speed.contexts import SpeedTest, SyclamaContext, TimedContext
from bench.speed.output import Row
from bench.speed.peers.interface import CacheTypes, Peer, PeerContext, Subject
from bench.speed.peers.registry import PEERS
from gguf_io import GGUFFile
from sycl_backend import Device, default_backend, open_device
from sycl_backend.profile import Profile
from syclama.cli.console import say
from syclama.cli.progress import progress
from syclama.cli.summary import explain
from syclama.devices import Devices
from syclama.files import open_model_file
from syclama.layers.network import Network
from syclama.options import DEFAULT_N_UBATCH, ModelOptions, PlacementOptions
from syclama.placement import Placement
from syclama.runtime.fit import plan_memory
from syclama.runtime.model_settings import require_generation
from syclama.runtime.settings import ContextSettings
from syclama.weights.adjusted import adjusted

# This pause before each run lets the previous context's threads stop spinning.
_SETTLE_SECONDS = 0.05


@dataclass(frozen=True)
class _LoadedModel:
    """A model whose weights are on the devices. The peers have loaded it too."""

    name: str
    network: Network
    devices: Devices
    peers: list[Peer]
    moe_cache_mib: int | None  # Fitting may have chosen it.


def measure_all(arguments: argparse.Namespace) -> Iterator[Row]:
    """Yield a row for each combination, as soon as it is measured."""
    with tempfile.TemporaryDirectory(prefix="syclama-bench-", ignore_cleanup_errors=True) as folder:
        device_settings = product(
            arguments.device, arguments.threads, arguments.n_gpu_layers, arguments.override_tensor
        )
        # Under mpiexec, only rank 0 gets past this line.
        device_groups = [Devices(_placement(arguments, *setting)) for setting in device_settings]
        files = {name: _open(name, Path(folder), is_repository=False) for name in arguments.model or []}
        files |= {name: _open(name, Path(folder), is_repository=True) for name in arguments.hf_repo or []}
        asked_for = {devices: devices.placement for devices in device_groups}
        for (name, file), devices in product(files.items(), device_groups):
            devices.placement = asked_for[devices]  # Fitting may have replaced it for the previous model.
            model = _load(arguments, name, file, devices)
            for n_batch, n_ubatch, test in product(arguments.batch_size, arguments.ubatch_size, _tests(arguments)):
                yield from _measure(arguments, model, test, n_batch, n_ubatch)
            del model  # The peers must free their copies before they load the next model.


def _placement(
    arguments: argparse.Namespace, device: str | None, threads: int | None, layers: int | None, overrides: str
) -> Placement:
    swept = {"device": None if device == "auto" else device, "threads": threads, "n_gpu_layers": layers}
    keywords = PlacementOptions.known_keywords(vars(arguments)) | swept | {"override_tensor": overrides}
    keywords["op_offload"] = not arguments.no_op_offload
    keywords["fit"] = arguments.fit_target is not None  # As in llama-bench, a model is fitted only on request.
    return Placement.from_options(PlacementOptions.from_keywords(keywords))


def _open(name: str, folder: Path, is_repository: bool) -> GGUFFile:
    """Open a model's file. A synthetic model is first written to `folder`."""
    if name.lower().startswith(synthetic.PREFIX):
        return open_model_file(synthetic.build(name, folder))
    with progress() as report:
        return open_model_file(name, is_repository, report)


def _load(arguments: argparse.Namespace, name: str, file: GGUFFile, devices: Devices) -> _LoadedModel:
    if arguments.profile:
        # A device can time its launches only if it was created with a profile.
        devices.device = default_backend().create_device(devices.device.handle, devices.device.facts, profile=Profile())
    network = devices.describe(adjusted(file, ModelOptions(load_mode=vars(arguments).get("load_mode"))))
    require_generation(network)
    largest = max(_tests(arguments), key=lambda test: test.n_ctx)
    n_ubatch = max(arguments.ubatch_size, key=lambda size: size or 0)
    contexts = _context_settings(arguments, largest, max(arguments.batch_size), n_ubatch)
    # What is left would make a cache of experts for only one context, and the others could not be compared with it.
    first = replace(contexts[0], moe_cache_mib=contexts[0].moe_cache_mib or 0) if contexts[1:] else contexts[0]
    network, fitted = devices.fit(network, first, lambda tried: [_sized_like(tried, each) for each in contexts])
    devices.upload(network)
    return _LoadedModel(name, network, devices, _load_peers(arguments, network, devices), fitted.moe_cache_mib)


def _sized_like(first: ContextSettings, other: ContextSettings) -> ContextSettings:
    """A test's contexts are all in memory at once, each with the sizes that fitting tries for the first."""
    return replace(other, n_ubatch=first.n_ubatch, moe_cache_mib=first.moe_cache_mib)


def _load_peers(arguments: argparse.Namespace, network: Network, devices: Devices) -> list[Peer]:
    if not arguments.peer:
        return []

    def new_context(test: SpeedTest) -> SyclamaContext:
        settings = ContextSettings.parse(n_ctx=test.n_ctx)
        with progress() as report:
            memory_plan = plan_memory(devices.device, network, settings, report)
        return SyclamaContext(test, devices.executor(memory_plan))

    # A peer gets as many threads as syclama has, up to what the CPU offers.
    threads = open_device("cpu", devices.device.hardware.compute_units).hardware.compute_units
    subject = Subject(network, _tests(arguments), _cache_types(arguments), threads, new_context)
    return [PEERS[name](arguments, subject) for name in arguments.peer]


def _tests(arguments: argparse.Namespace) -> list[SpeedTest]:
    sizes = [(n_prompt, 0) for n_prompt in arguments.n_prompt]
    sizes += [(0, n_gen) for n_gen in arguments.n_gen]
    sizes += arguments.pg or []
    return [
        SpeedTest(n_prompt, n_gen, depth)
        for depth in arguments.n_depth
        for n_prompt, n_gen in sizes
        if n_prompt or n_gen
    ]


def _cache_types(arguments: argparse.Namespace) -> list[CacheTypes]:
    """Return the pairs of K and V types to measure."""
    if arguments.cache_type:
        return [(name, name) for name in arguments.cache_type]
    return list(product(arguments.cache_type_k, arguments.cache_type_v))


def _context_settings(
    arguments: argparse.Namespace, test: SpeedTest, n_batch: int, n_ubatch: int | None
) -> list[ContextSettings]:
    """List each combination of cache, attention and int8 settings."""
    combinations = product(_cache_types(arguments), arguments.kv_exact, arguments.attn, arguments.int8_prefill)
    return [
        ContextSettings.parse(
            n_ctx=test.n_ctx,
            type_k=type_k,
            type_v=type_v,
            n_batch=n_batch,
            n_ubatch=n_ubatch,
            attn=attn,
            workspace_mib=arguments.attn_workspace,
            rotate_kv=not arguments.no_kv_rotate,
            kv_exact=kv_exact,
            int8_prefill=int8_prefill,
            fit_target=arguments.fit_target,
            moe_cache_mib=vars(arguments).get("moe_cache_mib"),
        )
        for (type_k, type_v), kv_exact, attn, int8_prefill in combinations
    ]


def _syclama_contexts(
    arguments: argparse.Namespace, model: _LoadedModel, test: SpeedTest, n_batch: int, n_ubatch: int | None
) -> dict[SyclamaContext, CacheTypes]:
    """Return a context for each combination of settings, with its K and V types."""
    contexts = {}
    for settings in _context_settings(arguments, test, n_batch, n_ubatch):
        settings = replace(settings, moe_cache_mib=model.moe_cache_mib)
        with progress() as report:
            memory_plan = plan_memory(model.devices.device, model.network, settings, report)
        context = SyclamaContext(test, model.devices.executor(memory_plan))
        contexts[context] = (settings.type_k.name, settings.type_v.name)
    return contexts


def _peer_contexts(
    model: _LoadedModel, test: SpeedTest, n_batch: int, n_ubatch: int
) -> dict[CacheTypes, dict[str, Sequence[PeerContext]]]:
    """Return the contexts of all peers, by syclama's cache types and then by the prefix of their fields."""
    contexts: dict[CacheTypes, dict[str, Sequence[PeerContext]]] = defaultdict(dict)
    for peer in model.peers:
        for cache, rivals in peer.rivals(test, n_batch, n_ubatch).items():
            contexts[cache] |= rivals
    return contexts


def _measure(
    arguments: argparse.Namespace, model: _LoadedModel, test: SpeedTest, n_batch: int, n_ubatch: int | None
) -> Iterator[Row]:
    """Time one test in all its contexts, and yield a row for each of syclama's."""
    contexts = _syclama_contexts(arguments, model, test, n_batch, n_ubatch)
    peers = _peer_contexts(model, test, n_batch, n_ubatch or DEFAULT_N_UBATCH)
    peer_contexts = dict.fromkeys(each for rivals in peers.values() for group in rivals.values() for each in group)
    time.sleep(arguments.delay)
    profiles = _time_in_turns(arguments, [*contexts, *peer_contexts], model.devices.device, f"{model.name}: {test}")

    for context, cache in contexts.items():
        # A short test cuts the batch, and its row still shows the usual size.
        default_n_ubatch = max(DEFAULT_N_UBATCH, context.executor.memory_plan.settings.n_ubatch)
        row = rows.row(context, model.name, n_batch, n_ubatch or default_n_ubatch, model.devices.placement)
        for prefix, rivals in peers[cache].items():
            row |= rows.peer_fields(prefix, context, rivals)
        yield row
        if arguments.verbose:
            explain(context.executor)
        if arguments.profile:
            flags = f"--attn {row['attn']}, --int8-prefill {row['int8_prefill']}"
            _print_profile(f"{test}, {'/'.join(cache)} cache, {flags}", context, profiles[context])


def _time_in_turns(
    arguments: argparse.Namespace, contexts: list[TimedContext], device: Device, title: str
) -> dict[TimedContext, Profile]:
    """Prepare the contexts and time them. Return their profiles, which are empty without `--profile`."""
    if arguments.progress:
        say(f"{title}: preparing")
    for context in contexts:
        context.prepare(warm_up=not arguments.no_warmup)

    profiles = {context: Profile() for context in contexts}
    for number in range(1, arguments.repetitions + 1):
        if arguments.progress:
            say(f"{title}: run {number} of {arguments.repetitions}")
        for context in contexts:
            if arguments.profile:
                device.profile = profiles[context]
            time.sleep(_SETTLE_SECONDS)
            context.time_once()
    if arguments.profile:
        device.profile = Profile()  # Later launches must not count for the last context.
    return profiles


def _print_profile(title: str, context: TimedContext, profile: Profile) -> None:
    total = sum(context.seconds)
    n_runs = len(context.seconds)
    host_seconds = total - sum(profile.seconds.values())
    parts = [*Counter(profile.seconds).most_common(), ("host, between launches", host_seconds)]
    say(f"profile of {title}: {1e3 * total / n_runs:.1f} ms and {profile.launches // n_runs} launches a run")
    say("\n".join(f"  {name:<26}{1e3 * seconds / n_runs:>10.2f} ms {seconds / total:>6.1%}" for name, seconds in parts))
