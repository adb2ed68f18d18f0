"""The kernel variants that this machine runs, and facts for devices that it lacks."""

from dataclasses import replace
from functools import cache

from bench.ops.guards import GuardedDevice
from sycl_backend import DeviceFacts
from sycl_backend.discovery import host_instruction_sets, select, with_kernels

# Best first. The plain kernels also run at AVX-512's width, so that machines without it test that shape.
VARIANTS = [*reversed(host_instruction_sets()), "plain-16", "gpu"]

CPU = DeviceFacts("a CPU", "cpu", "cpu", "x86-64", 8, 32 << 30, 16 << 30, isa="avx2", lanes=8)
BATTLEMAGE = DeviceFacts("a B580", "gpu", "gpu", "battlemage", 160, 12 << 30, 4 << 30, discrete=True, xmx=True)
INTEGRATED = DeviceFacts("an Iris Xe", "gpu", "gpu", "xe-lp", 96, 12 << 30, 4 << 30)


@cache
def guarded_device(variant):
    found = select("cpu")
    facts = with_kernels(found.facts, variant.removesuffix("-16"))
    return GuardedDevice(found.handle, replace(facts, lanes=16) if variant == "plain-16" else facts)
