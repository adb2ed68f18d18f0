"""Finding devices, reading their facts, and choosing one."""

import os
from dataclasses import dataclass, replace
from functools import cache

from sycl_backend import opencl, system
from sycl_backend.errors import Error
from sycl_backend.facts import DeviceFacts, Family, InstructionSet
from sycl_backend.runtime import dpctl

_AVX2_FLAGS = {"avx2", "fma", "f16c"}
_AVX512_FLAGS = {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"}
_AVX512_VNNI_TARGETS = {"cascadelake", "icelake-client", "icelake-server", "sapphirerapids", "graniterapids"}


@dataclass(frozen=True)
class Found:
    label: str  # SYCL0, SYCL1, ..., best first
    facts: DeviceFacts
    handle: dpctl.SyclDevice


def gpu_architecture(major: int, release: int) -> str:
    if major == 12:
        generations = ((55, "xe-lp"), (60, "alchemist"), (70, "ponte-vecchio"))
        return next((name for limit, name in generations if release < limit), "xe-lpg")
    if major == 20:
        return "battlemage" if release < 4 else "xe2"
    return "xe3" if major >= 30 else "unknown"


def instruction_sets(flags: frozenset[str], target: str) -> list[InstructionSet]:
    """The kernel variants that run, best last. An intrinsic that the compiler's target lacks aborts the process."""
    native = target in ("", "auto")
    sets: list[InstructionSet] = ["plain"]
    if flags >= _AVX2_FLAGS and (native or target in {"core-avx2", "skx", *_AVX512_VNNI_TARGETS}):
        sets.append("avx2")
        if flags >= _AVX512_FLAGS and (native or target in _AVX512_VNNI_TARGETS):
            sets.append("avx512-vnni")
    return sets


def host_instruction_sets() -> list[InstructionSet]:
    return instruction_sets(system.cpu_flags(), os.environ.get("CL_CONFIG_CPU_TARGET_ARCH", ""))


def with_kernels(facts: DeviceFacts, kernels: str) -> DeviceFacts:
    """`facts` for another kernel variant of the same device: a family, or a CPU's instruction set."""
    if kernels == "gpu":
        return replace(facts, family="gpu", isa="plain", lanes=16)
    runnable = host_instruction_sets() if facts.kind == "cpu" else []
    for isa in reversed(runnable):
        if kernels in ("cpu", isa):
            return replace(facts, family="cpu", isa=isa, lanes=16 if isa == "avx512-vnni" else 8)
    choices = ["gpu", *(["cpu", *runnable] if runnable else [])]
    raise Error(f"{facts.name} cannot run the '{kernels}' kernels; SYCLAMA_KERNELS may be {', '.join(choices)}")


def _facts(device: dpctl.SyclDevice) -> DeviceFacts:
    kind: Family = "gpu" if device.is_gpu else "cpu"
    facts = DeviceFacts(
        name=device.name.strip(),
        kind=kind,
        family=kind,
        architecture="x86-64",
        compute_units=device.max_compute_units,
        memory_bytes=device.global_mem_size,
        max_allocation_bytes=device.max_mem_alloc_size,
        driver=device.driver_version,
    )
    if kind == "cpu":
        return with_kernels(facts, "cpu")
    return replace(
        facts,
        architecture=gpu_architecture(*opencl.ip_version(device)),
        # Some drivers report more, but kernels built with default options address 4 GiB of one allocation.
        max_allocation_bytes=min(facts.max_allocation_bytes, (4 << 30) - (1 << 20)),
        discrete=not opencl.shares_host_memory(device),
        xmx="cl_intel_subgroup_matrix_multiply_accumulate" in opencl.extensions(device),
    )


def preference(facts: DeviceFacts) -> tuple[bool, bool, int]:
    return facts.kind != "gpu", not facts.discrete, -facts.memory_bytes if facts.kind == "gpu" else 0


@cache
def find_devices() -> tuple[Found, ...]:
    """The usable devices, best first. They are OpenCL's, since only that backend builds kernels from source."""
    handles = [d for d in dpctl.get_devices(backend="opencl") if d.is_cpu or (d.is_gpu and "Intel" in d.vendor)]
    ranked = sorted(((_facts(handle), handle) for handle in handles), key=lambda pair: preference(pair[0]))
    return tuple(Found(f"SYCL{index}", facts, handle) for index, (facts, handle) in enumerate(ranked))


def select(name: str | None) -> Found:
    """The device called `name`: SYCL0, 0, cpu or gpu in any letter case. `none` is llama.cpp's word for the CPU."""
    devices = find_devices()
    if not devices:
        raise Error("no SYCL device was found; unset ONEAPI_DEVICE_SELECTOR, and import syclama before dpctl or dpnp")
    wanted = "0" if name is None else str(name).strip().lower().removeprefix("opencl:").replace("none", "cpu")
    for index, found in enumerate(devices):
        if wanted in (str(index), found.label.lower(), found.facts.kind):
            kernels = os.environ.get("SYCLAMA_KERNELS", "").strip().lower()
            return replace(found, facts=with_kernels(found.facts, kernels)) if kernels else found
    if wanted == "gpu":
        raise Error(f"no Intel GPU was found; {system.GPU_DRIVER_ADVICE}")
    listing = ", ".join(f"{found.label} ({found.facts.kind})" for found in devices)
    raise Error(f"there is no device {name!r}; this machine has {listing}")
