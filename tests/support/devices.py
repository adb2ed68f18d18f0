"""The kernel variants that this machine runs, and facts for devices that it lacks."""

from functools import cache

from bench.ops.guards import GuardedDevice
from sycl_backend import DeviceFacts, Hardware, default_backend
from sycl_backend.discovery import OPT_IN, host_instruction_sets, with_kernels
from sycl_backend.generations import CARDS, gpu_facts

_OPT_IN = [isa for isa in host_instruction_sets() if isa in OPT_IN]
# The default first. "plain-16" has the shapes of AVX-512 on an AMD core, so that every machine tests them.
VARIANTS = [isa for isa in reversed(host_instruction_sets()) if isa not in OPT_IN]
VARIANTS += ["plain-16", "gpu-16", "gpu-8", "gpu-no-xmx", "gpu-plain"]
# With those that differ only in matmul and attention.
MATMUL_VARIANTS = [*VARIANTS, *_OPT_IN, "amx-emulated"]

CPU = DeviceFacts(Hardware("a CPU", "cpu", "cpu", "x86-64", 8, 32 << 30, 16 << 30, isa="avx2", lanes=8))
BATTLEMAGE = CARDS["b580"]
INTEGRATED = gpu_facts("an Iris Xe", "xe-lp", 96, 12 << 30, discrete=False)


def fresh_device(backend=None, only=None, **changes):
    """The CPU with the gpu family, as a new process would open it."""
    found = default_backend().select("cpu")
    facts = with_kernels(found.facts, "gpu-16").with_hardware(**changes)
    return (backend or default_backend()).create_device(found.handle, facts.with_overrides(only_variant=only))


@cache
def guarded_device(variant):
    found = default_backend().select("cpu")
    facts = with_kernels(found.facts, variant.replace("plain-16", "plain"))
    return default_backend().create_device(
        found.handle, facts.with_hardware(lanes=16, winograd=True) if variant == "plain-16" else facts, GuardedDevice
    )
