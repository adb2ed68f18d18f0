"""What sets Intel's GPU generations apart, and the cards that `syclama plan` knows by name."""

import re
from typing import NamedTuple

from sycl_backend.facts import DeviceFacts
from sycl_backend.hardware import Hardware

# Some drivers report more, but kernels built with default options address only 4 GiB of one allocation.
MAX_ALLOCATION_BYTES = (4 << 30) - (1 << 20)


class Generation(NamedTuple):
    """The traits that all GPUs of one architecture share."""

    sub_group: int
    """The narrowest sub-group size, which is the one that the matrix unit needs."""
    xmx: bool
    """Whether it has XMX, Intel's matrix unit."""
    max_flops_per_unit: int
    """One attention launch may do this much work for each vector engine.

    Drivers reset a GPU whose kernel does not yield for about 0.6 s. At a tenth of the engine's peak, this much takes
    0.15 s at the most.
    """
    unfused_head_sizes: tuple[int, ...] = ()
    """For these head sizes, llama.cpp avoids oneDNN's fused attention kernel."""


GENERATIONS = {
    "xe-lp": Generation(sub_group=8, xmx=False, max_flops_per_unit=1 << 28),
    "xe-lpg": Generation(sub_group=8, xmx=False, max_flops_per_unit=1 << 28),
    "alchemist": Generation(sub_group=8, xmx=True, max_flops_per_unit=1 << 29, unfused_head_sizes=(64,)),
    "ponte-vecchio": Generation(sub_group=16, xmx=True, max_flops_per_unit=1 << 31),
    "battlemage": Generation(sub_group=16, xmx=True, max_flops_per_unit=1 << 31),
    "xe2": Generation(sub_group=16, xmx=True, max_flops_per_unit=1 << 31),
    "xe3": Generation(sub_group=16, xmx=True, max_flops_per_unit=1 << 31),
    "unknown": Generation(sub_group=8, xmx=False, max_flops_per_unit=1 << 28),
}


def decode_version(version: int) -> tuple[int, int]:
    """Split CL_DEVICE_IP_VERSION_INTEL into its major and release numbers, such as (20, 1) for the B580."""
    # Newer drivers put the major number in the top 10 bits, and the release in the 8 bits below those.
    if version >> 22:
        return version >> 22, version >> 14 & 0xFF
    # Drivers up to 2022 give one byte each to the major number, a family in their own numbering, and "discrete".
    major = version >> 16
    family = version >> 8 & 0xFF
    discrete = version & 0xFF
    release_by_family = {7: 55 if discrete else 70, 8: 60}
    return major, release_by_family.get(family, 0)


def gpu_architecture(major: int, release: int) -> str:
    """Return the key of `GENERATIONS` for an IP version."""
    if major == 12:
        if release < 55:
            return "xe-lp"
        if release < 60:
            return "alchemist"
        return "ponte-vecchio" if release < 70 else "xe-lpg"
    if major == 20:
        return "battlemage" if release < 4 else "xe2"
    return "xe3" if major >= 30 else "unknown"


def fused_head_size(architecture: str, xmx: bool, driver: str = "") -> int:
    """Return the largest head size for which oneDNN has a fused attention kernel, or 0 if it has none."""
    # That kernel is made of micro-kernels, which drivers are only sure to accept from version 24.22 on.
    version = re.match(r"(\d\d)\.(\d+)\.\d+$", driver)
    if version and (int(version[1]), int(version[2])) < (24, 22):
        return 0
    if not xmx:
        return 256 if architecture == "xe-lpg" else 0
    return 576 if GENERATIONS[architecture].sub_group == 16 else 512


def gpu_facts(name: str, architecture: str, compute_units: int, memory_bytes: int, discrete: bool) -> DeviceFacts:
    """Describe a GPU that is typical of its generation. `compute_units` counts vector engines."""
    generation = GENERATIONS[architecture]
    hardware = Hardware(
        name=name,
        kind="gpu",
        family="gpu",
        architecture=architecture,
        compute_units=compute_units,
        memory_bytes=memory_bytes,
        max_allocation_bytes=MAX_ALLOCATION_BYTES,
        discrete=discrete,
        xmx=generation.xmx,
        block_2d=generation.sub_group == 16,
        lanes=generation.sub_group,
        max_flops_per_launch=compute_units * generation.max_flops_per_unit,
        fused_head_size=fused_head_size(architecture, generation.xmx),
        unfused_head_sizes=generation.unfused_head_sizes,
    )
    return DeviceFacts(hardware)


def _card(name: str, architecture: str, compute_units: int, gib: int) -> DeviceFacts:
    # The driver keeps about a twentieth of a card's memory.
    return gpu_facts(f"Intel Arc {name}", architecture, compute_units, (gib << 30) * 19 // 20, discrete=True)


CARDS = {
    "a770": _card("A770", "alchemist", compute_units=512, gib=16),
    "b580": _card("B580", "battlemage", compute_units=160, gib=12),
    "b50": _card("Pro B50", "battlemage", compute_units=128, gib=16),
    "b60": _card("Pro B60", "battlemage", compute_units=160, gib=24),
    "b70": _card("Pro B70", "battlemage", compute_units=256, gib=32),
}
