"""A device's facts, the kernels that it can run, and its rank among the others."""

import os
from dataclasses import dataclass
from typing import Any

import host_os
from sycl_backend import opencl
from sycl_backend.errors import Error
from sycl_backend.facts import DeviceFacts
from sycl_backend.generations import decode_version, fused_head_size, gpu_architecture, gpu_facts
from sycl_backend.hardware import Hardware, InstructionSet

_WORTHWHILE_ENGINES = 80  # an integrated GPU with fewer, and no XMX, has less arithmetic than the CPU beside it
_AVX2_FLAGS = {"avx2", "fma", "f16c"}
_AVX512_FLAGS = {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_AMX_FLAGS = {"amx_tile", "amx_int8", "amx_bf16"}
_AMX_TARGETS = {"sapphirerapids", "graniterapids"}
_AVX512_VNNI_TARGETS = {"cascadelake", "icelake-client", "icelake-server", *_AMX_TARGETS}
# No CPU of their kind has run these yet, so they run only when they are named.
OPT_IN: set[InstructionSet] = {"avx-vnni", "amx"}


@dataclass(frozen=True)
class DiscoveredDevice:
    label: str  # SYCL0, SYCL1, ..., best first
    facts: DeviceFacts
    handle: Any  # a dpctl device


def instruction_sets(flags: frozenset[str], target: str) -> list[InstructionSet]:
    """The kernel variants that run, best last. An intrinsic that the compiler's target lacks aborts the process."""
    native = target in ("", "auto")
    sets: list[InstructionSet] = ["plain"]
    if flags >= _AVX2_FLAGS and (native or target in {"core-avx2", "skx", *_AVX512_VNNI_TARGETS}):
        sets.append("avx2")
        has_wide = flags >= _AVX512_FLAGS | {"avx512_vnni"} and (native or target in _AVX512_VNNI_TARGETS)
        if not has_wide and flags >= _AVX512_FLAGS and (native or target == "skx"):
            sets.append("avx512")
        if has_wide or ("avx_vnni" in flags and native):  # AVX-512 has the same products at half its width
            sets.append("avx-vnni")
        if has_wide:
            sets.append("avx512-vnni")
        if has_wide and flags >= _AMX_FLAGS and (native or target in _AMX_TARGETS):
            sets.append("amx")
    return sets


def host_instruction_sets() -> list[InstructionSet]:
    sets = instruction_sets(host_os.cpu_flags(), os.environ.get("CL_CONFIG_CPU_TARGET_ARCH", ""))
    return [isa for isa in sets if isa != "amx" or host_os.permit_tiles()]


def kernel_variants(facts: DeviceFacts) -> dict[str, DeviceFacts]:
    """What SYCLAMA_KERNELS may name on this device."""
    gpu, variants = facts, dict[str, DeviceFacts]()
    if facts.hardware.kind == "cpu":
        own = facts.with_hardware(family="cpu", xmx=False, amx=False, block_2d=False).with_overrides(only_variant=None)
        for isa in host_instruction_sets():
            lanes, winograd = (
                16 if isa in ("avx512", "avx512-vnni", "amx") else 8,
                isa == "avx512-vnni" and host_os.is_amd(),
            )
            variants[isa] = own.with_hardware(isa=isa, lanes=lanes, amx=isa == "amx", winograd=winograd)
            if isa not in OPT_IN:
                variants["cpu"] = variants[isa]
        variants["amx-emulated"] = variants.get("avx512-vnni", variants["plain"]).with_hardware(
            lanes=16, amx=True, winograd=False
        )
        gpu = facts.with_hardware(
            amx=False, winograd=False, family="gpu", isa="plain", lanes=16, xmx=True, block_2d=True
        )
        variants |= {"gpu-16": gpu, "gpu-8": gpu.with_hardware(lanes=8, block_2d=False)}
    no_xmx = variants.get("gpu-8", gpu).with_hardware(xmx=False)
    return variants | {"gpu": gpu, "gpu-no-xmx": no_xmx, "gpu-plain": gpu.with_overrides(only_variant="")}


def with_kernels(facts: DeviceFacts, kernels: str) -> DeviceFacts:
    kernels = kernels.replace("amx-twin", "amx-emulated")
    if kernels not in (variants := kernel_variants(facts)):
        raise Error(
            f"{facts.hardware.name} cannot run the '{kernels}' kernels; SYCLAMA_KERNELS may be {', '.join(variants)}"
        )
    return variants[kernels]


def read_facts(device: Any) -> DeviceFacts:
    name, units, memory = device.name.strip(), device.max_compute_units, device.global_mem_size
    if device.is_cpu:
        cores = min(units, host_os.usable_cores())
        facts = DeviceFacts(Hardware(name, "cpu", "cpu", "x86-64", cores, memory, device.max_mem_alloc_size))
        return with_kernels(facts.with_hardware(driver=device.driver_version, runtime_threads=units), "cpu")
    architecture = gpu_architecture(*decode_version(opencl.ip_version(device)))
    facts = gpu_facts(name, architecture, units, memory, discrete=not opencl.shares_host_memory(device))
    # The driver knows better than the generation: Arrow Lake has XMX and Meteor Lake has not.
    xmx = "cl_intel_subgroup_matrix_multiply_accumulate" in opencl.extensions(device)
    return facts.with_hardware(
        max_allocation_bytes=min(facts.hardware.max_allocation_bytes, device.max_mem_alloc_size),
        driver=device.driver_version,
        pci_address=opencl.pci_address(device),
        xmx=xmx,
        fused_head_size=fused_head_size(architecture, xmx, device.driver_version),
        block_2d="cl_intel_subgroup_2d_block_io" in opencl.extensions(device),
        lanes=min(device.sub_group_sizes),
    )


def as_asked(facts: DeviceFacts) -> DeviceFacts:
    """With the kernels that the environment names."""
    kernels, matmul = (os.environ.get(f"SYCLAMA_{name}", "").strip().lower() for name in ("KERNELS", "MATMUL"))
    if matmul not in ("", "auto", "onednn", "own"):
        raise Error(f"SYCLAMA_MATMUL is {matmul!r}, and may be auto, onednn or own")
    facts = with_kernels(facts, kernels) if kernels else facts
    return facts if matmul in ("", "auto") else facts.with_overrides(matmul=matmul)


def preference(facts: DeviceFacts) -> tuple[int, int]:
    """Cards come first, the largest before the others, and a weak integrated GPU last."""
    if facts.hardware.kind == "cpu":
        return 2, 0
    strong = facts.hardware.xmx or (
        facts.hardware.architecture != "unknown" and facts.hardware.compute_units >= _WORTHWHILE_ENGINES
    )
    return 0 if facts.hardware.discrete else 1 if strong else 3, -facts.hardware.memory_bytes
