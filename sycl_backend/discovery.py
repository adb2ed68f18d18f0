"""Finding devices, reading their facts, and choosing one."""

import os
from dataclasses import dataclass, replace
from functools import cache

from sycl_backend import opencl, system
from sycl_backend.errors import Error
from sycl_backend.facts import DeviceFacts, InstructionSet
from sycl_backend.generations import gpu_architecture, gpu_facts
from sycl_backend.runtime import dpctl

_AVX2_FLAGS = {"avx2", "fma", "f16c"}
_AVX512_FLAGS = {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"}
_AVX512_VNNI_TARGETS = {"cascadelake", "icelake-client", "icelake-server", "sapphirerapids", "graniterapids"}


@dataclass(frozen=True)
class Found:
    label: str  # SYCL0, SYCL1, ..., best first
    facts: DeviceFacts
    handle: dpctl.SyclDevice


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


def kernel_variants(facts: DeviceFacts) -> dict[str, DeviceFacts]:
    """What SYCLAMA_KERNELS may name on this device."""
    gpu, variants = facts, dict[str, DeviceFacts]()
    if facts.kind == "cpu":
        own = replace(facts, family="cpu", xmx=False, block_2d=False, only=None)
        for isa in host_instruction_sets():
            variants["cpu"] = variants[isa] = replace(own, isa=isa, lanes=16 if isa == "avx512-vnni" else 8)
        gpu = replace(facts, family="gpu", isa="plain", lanes=16, xmx=True, block_2d=True)
        variants |= {"gpu-16": gpu, "gpu-8": replace(gpu, lanes=8, block_2d=False)}
    no_xmx = replace(variants.get("gpu-8", gpu), xmx=False)
    return variants | {"gpu": gpu, "gpu-no-xmx": no_xmx, "gpu-plain": replace(gpu, only="")}


def with_kernels(facts: DeviceFacts, kernels: str) -> DeviceFacts:
    if kernels not in (variants := kernel_variants(facts)):
        raise Error(f"{facts.name} cannot run the '{kernels}' kernels; SYCLAMA_KERNELS may be {', '.join(variants)}")
    return variants[kernels]


def _facts(device: dpctl.SyclDevice) -> DeviceFacts:
    name, units, memory = device.name.strip(), device.max_compute_units, device.global_mem_size
    if device.is_cpu:
        facts = DeviceFacts(name, "cpu", "cpu", "x86-64", units, memory, device.max_mem_alloc_size)
        return with_kernels(replace(facts, driver=device.driver_version), "cpu")
    architecture = gpu_architecture(*opencl.ip_version(device))
    facts = gpu_facts(name, architecture, units, memory, discrete=not opencl.shares_host_memory(device))
    # The driver knows better than the generation: Arrow Lake has XMX and Meteor Lake has not.
    return replace(
        facts,
        max_allocation_bytes=min(facts.max_allocation_bytes, device.max_mem_alloc_size),
        driver=device.driver_version,
        xmx="cl_intel_subgroup_matrix_multiply_accumulate" in opencl.extensions(device),
        block_2d="cl_intel_subgroup_2d_block_io" in opencl.extensions(device),
        lanes=min(device.sub_group_sizes),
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
