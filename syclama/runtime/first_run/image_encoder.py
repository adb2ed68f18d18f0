"""The first-run check of an image encoder. It compares each kind of its operations on a card with the CPU device."""

import gc
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from graphs.attention import Policy
from graphs.tuning import tuner_of
from graphs.tuning.errors import why_wrong
from graphs.tuning.journal import setup_digest
from sycl_backend import Device, DeviceFacts, Error, Kernel, default_backend
from sycl_backend.disk_cache import digest
from sycl_backend.errors import OutOfMemory
from syclama.runtime.encoder import EncoderPlan
from syclama.runtime.first_run.check import records, warn_of
from syclama.runtime.first_run.fallback import without_variants
from syclama.runtime.first_run.image_operations import WatchedTileStep, run_operations
from syclama.runtime.first_run.operations import Launched, Operation
from syclama.runtime.probes import passes_probes
from syclama.vision import declare_encoder

# These limit the normalized mean squared error. Matmuls and attention round their operands, and not alike.
_NMSE_LIMITS = {"matmul": 1e-3, "attention": 1e-3}
_NMSE_LIMIT = 1e-6
_SEED = 0


class _Failure(NamedTuple):
    """The first operation that was wrong. It holds no device memory."""

    name: str
    launched: tuple[Launched, ...]
    n_tokens: int
    number: int  # It is this one among the pass's kinds of operation.


def checked_encoder(device: Device, plan: EncoderPlan) -> EncoderPlan:
    """Return the plan with the kernels that are right and fastest on `device`. On a card, this loads the weights."""
    tuner = tuner_of(device)
    if tuner.is_active:
        tuner.tune(plan.benchmarks)
    plan = plan.with_facts(tuner.facts())
    if not tuner.is_active or records(device).get(_record_key(plan)):
        return plan
    return run_encoder_check(device, plan)


def _record_key(plan: EncoderPlan) -> str:
    facts = plan.facts
    choices = [facts.pick(benchmark.key, benchmark.variants(facts)) for benchmark in plan.benchmarks]
    tensors = [(tensor.name, tensor.type, tensor.shape) for tensor in plan.encoder.weights.file.tensors.values()]
    heads = plan.attention_spec(plan.max_tile_tokens)
    kernels = (choices, sorted(facts.tuning.rejected), facts.overrides, plan.policy)
    return digest(setup_digest(facts), repr(kernels), repr((plan.encoder.kind, plan.max_tile_tokens, heads, tensors)))


def run_encoder_check(device: Device, plan: EncoderPlan) -> EncoderPlan:
    """Check the plan even if it has passed before, and return it without the kernels that are wrong."""
    name = device.hardware.name
    records(device).remove(_record_key(plan))
    if not plan.encoder.weights.is_loaded:
        plan.encoder.weights.upload(device)
    if all(found.facts.hardware.kind != "cpu" for found in default_backend().devices):
        warnings.warn(f"the image encoder on {name} is not checked, since there is no CPU device", stacklevel=1)
        return plan
    try:
        faults = _find_faults(device, plan)
    except OutOfMemory as error:
        warnings.warn(f"the image encoder on {name} is not checked: {error}", stacklevel=1)
        return plan
    finally:
        # The card may have room for only one workspace, and the graphs' objects refer to each other.
        device.wait()
        gc.collect()
    for variant, operation in faults.items():
        tuner_of(device).reject(variant, f"its results in {operation} differ from the CPU's")
    if faults:
        warn_of(faults, name)
        return checked_encoder(device, plan)  # The tuner may prefer other successors than those that were tried.
    records(device).put(_record_key(plan), b"the image encoder agrees with the CPU's")
    return plan


def _find_faults(card: Device, plan: EncoderPlan) -> dict[str, str]:
    """Leave out one variant after another until all operations are right. Return each with its wrong operation."""
    backend = default_backend()
    cpu = backend.host(backend.host_facts())
    encoder = declare_encoder(plan.encoder.weights.file, cpu.facts)
    encoder.weights.upload(cpu)
    reference = EncoderPlan(encoder, cpu.facts, plan.max_tokens, Policy(onednn_allowed=False))
    reference.buffers.allocate(cpu)

    faults: dict[str, str] = {}
    while failure := _first_failure(card, plan, without_variants(plan.facts, faults), cpu, reference):
        operation = f"the image encoder's {failure.name}"
        variant = _variant_behind(failure, plan.with_facts(without_variants(plan.facts, faults)))
        if variant is None:
            kernels = dict.fromkeys(each.name if isinstance(each, Kernel) else each for each in failure.launched)
            raise Error(
                f"on {card.hardware.name}, the kernel {' or '.join(kernels)} gives other results in {operation} than "
                "the CPU does, and no kernel can take its place; use --no-mmproj-offload, and please report this"
            )
        faults[variant] = operation
        card.wait()
        gc.collect()
    return faults


def _first_failure(
    card: Device, users_plan: EncoderPlan, facts: DeviceFacts, cpu: Device, reference: EncoderPlan
) -> _Failure | None:
    # The user's plan gets no memory here, so a new one is made even for the same facts.
    plan = EncoderPlan(users_plan.encoder, facts, users_plan.max_tokens, users_plan.policy)
    plan.buffers.allocate(card)
    for n_tokens in _covering_sizes(plan):
        while not passes_probes(card, plan.graph(n_tokens)):
            plan.facts = without_variants(plan.facts, card.failures)
        found = run_operations(card, plan, n_tokens, _SEED)
        expected = run_operations(cpu, reference, n_tokens, _SEED)
        for index, ((operation, results), (_, right_results)) in enumerate(zip(found, expected, strict=True)):
            if not all(_agree(operation, *pair) for pair in zip(results, right_results, strict=True)):
                return _Failure(operation.name, operation.launched, n_tokens, index)
    return None


def _agree(operation: Operation, found: np.ndarray, expected: np.ndarray) -> bool:
    limit = _NMSE_LIMITS.get(operation.name, _NMSE_LIMIT)
    return bool(np.isfinite(found).all()) and not why_wrong(found, expected, limit)


def _covering_sizes(plan: EncoderPlan) -> Iterator[int]:
    """Yield the largest size of tile, and each smaller one that launches something new."""
    seen: set[Launched] = set()
    for n_tokens in plan.sample_sizes:
        operations = WatchedTileStep(plan, n_tokens).operations
        launched = {each for operation in operations for each in operation.launched}
        if not launched <= seen:
            seen |= launched
            yield n_tokens


def _variant_behind(failure: _Failure, plan: EncoderPlan) -> str | None:
    """Return a variant without which the failed operation would launch something else."""
    facts = plan.facts
    variants = dict.fromkeys(
        benchmark.kernel_of(facts, variant) for benchmark in plan.benchmarks for variant in benchmark.variants(facts)
    )
    for variant in filter(facts.allows, variants):
        try:
            step = WatchedTileStep(plan.with_facts(without_variants(facts, [variant])), failure.n_tokens)
        except Error:  # The user has forced this variant.
            continue
        if step.one_of_each_kind()[failure.number].launched != failure.launched:
            return variant
    return None
