"""Runs the first-run check once for a model, its settings and the kernels that were chosen, and acts on the outcome."""

import warnings
from collections.abc import Mapping
from dataclasses import replace

from graphs.tuning import tuner_of
from graphs.tuning.journal import setup_digest
from sycl_backend import Device, Kernel, default_backend
from sycl_backend.disk_cache import DiskCache, digest
from sycl_backend.errors import OutOfMemory
from syclama.layers.network import Network
from syclama.runtime.first_run.fallback import Search
from syclama.runtime.fit import benchmarks_of, require_room
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.stages import device_of

_MAX_CACHE_BYTES = 1 << 20


def records(device: Device) -> DiskCache:
    """Each record says that a check has passed, in the words of `--explain`."""
    return DiskCache(device.cache_folder / "checks", _MAX_CACHE_BYTES)


def _describe_network(network: Network) -> str:
    """Describe all of a model that decides which kernels run. The values of its weights do not."""
    weights = network.weights
    numbers = {key: value for key, value in weights.file.metadata.items() if isinstance(value, int | float)}
    tensors = [(tensor.name, tensor.type, tensor.shape) for tensor in weights.matrix_tensors]
    return repr((network.architecture, weights.shard, numbers, tensors))


def _record_key(memory_plan: MemoryPlan) -> str:
    facts = memory_plan.facts
    choices = [facts.pick(benchmark.key, benchmark.variants(facts)) for benchmark in benchmarks_of(memory_plan)]
    # With `-c max`, the size follows the free memory, and a slightly different one runs the same kernels.
    settings = replace(memory_plan.settings, n_ctx=1 << (memory_plan.settings.n_ctx - 1).bit_length())
    settings = replace(settings, moe_cache_mib=min(memory_plan.expert_cache.n_slots, 1))  # Its size does the same.
    networks = [_describe_network(plan.network) for plan in (memory_plan, memory_plan.head) if plan]
    kernels = repr((choices, sorted(facts.tuning.rejected), facts.overrides, memory_plan.crossing()))
    return digest(setup_digest(facts), kernels, repr(settings.as_plain()), *networks)


def _with_latest_results(device: Device, memory_plan: MemoryPlan) -> MemoryPlan:
    """Plan again if a variant has been rejected since the plan was made."""
    facts = tuner_of(device).facts()
    if facts.tuning.rejected <= memory_plan.facts.tuning.rejected:
        return memory_plan
    # An earlier card reaches the host through the transfers that all stages share.
    transfers = None if memory_plan.shard.is_last else memory_plan.transfers
    return MemoryPlan(memory_plan.network, facts, memory_plan.settings, transfers)


def checked(device: Device, memory_plan: MemoryPlan) -> MemoryPlan:
    """Return the plan, or one like it without the kernels that are wrong on its cards. Its weights must be loaded."""
    earlier = [checked(device_of(plan.network, device), plan) for plan in memory_plan.earlier_cards]
    if earlier != memory_plan.earlier_cards:
        memory_plan = MemoryPlan(memory_plan.network, memory_plan.facts, memory_plan.settings)
    if not tuner_of(device).is_active:
        return memory_plan
    memory_plan = _with_latest_results(device, memory_plan)
    if records(device).get(_record_key(memory_plan)):
        return memory_plan
    return run_check(device, memory_plan)


def warn_of(faults: Mapping[str, str], device_name: str) -> None:
    first, *others = faults
    subject = f"{first} and {len(others)} more (see --explain) are" if others else f"{first} is"
    operations = " and in ".join(dict.fromkeys(faults.values()))
    warnings.warn(
        f"on {device_name}, {subject} passed over: the results in {operations} differed from the CPU's, and are right "
        "with other kernels. Please report this with the file from 'syclama-test-ops --report FILE'. 'syclama tune' "
        "tries again",
        stacklevel=1,
    )


def run_check(device: Device, memory_plan: MemoryPlan) -> MemoryPlan:
    """Do for this plan's own card what `checked` does, even if the check has passed before."""
    require_room(device, memory_plan)
    name = device.hardware.name
    records(device).remove(_record_key(memory_plan))
    if all(found.facts.hardware.kind != "cpu" for found in default_backend().devices):
        warnings.warn(f"the model's results on {name} are not checked, since there is no CPU device", stacklevel=1)
        return memory_plan
    try:
        passed, faults = Search(device, memory_plan).run()
    except OutOfMemory as error:
        warnings.warn(f"the model's results on {name} are not checked: {error}", stacklevel=1)
        return memory_plan

    for variant, operation in faults.items():
        tuner_of(device).reject(variant, f"its results in {operation} differ from the CPU's")
    if faults:
        warn_of(faults, name)
    latest = _with_latest_results(device, memory_plan)
    if latest is not memory_plan:  # The tuner may prefer other successors than those that the search has tried.
        return checked(device, latest)

    n_kernels = sum(isinstance(each, Kernel) for each in passed.launched)
    record = (
        f"{passed.n_comparisons} results of {n_kernels} kernels agree with the CPU's; "
        f"the largest error is {passed.worst_excess:.0%} of its limit"
    )
    records(device).put(_record_key(memory_plan), record.encode())
    return memory_plan


def explain_check(device: Device, memory_plan: MemoryPlan) -> list[str]:
    """Return a line that says what the check found. A CPU gets none, unless SYCLAMA_TUNE=on."""
    if not tuner_of(device).is_active:
        return ["first-run check: skipped, as SYCLAMA_TUNE=off asks"] if device.hardware.kind == "gpu" else []
    record = records(device).get(_record_key(memory_plan))
    return [f"first-run check: {record.decode() if record else 'not run'}"]
