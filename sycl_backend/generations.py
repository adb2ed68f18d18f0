"""What sets Intel's GPU generations apart, and the cards that can be planned for by name."""

import re
from typing import NamedTuple

from sycl_backend.facts import DeviceFacts
from sycl_backend.hardware import Hardware

# Some drivers report more, but kernels built with default options address 4 GiB of one allocation.
MAX_ALLOCATION_BYTES = (4 << 30) - (1 << 20)


class Generation(NamedTuple):
    sub_group: int  # the narrowest, which XMX needs
    xmx: bool
    # Drivers reset a GPU whose kernel does not yield for about 0.6 s. At a tenth of a vector engine's peak, this much
    # attention takes it 0.15 s at the most.
    flops_a_call_and_unit: int
    unfused_head_sizes: tuple[int, ...] = ()  # those for which llama.cpp avoids oneDNN's fused kernel


GENERATIONS = {
    "xe-lp": Generation(8, False, 1 << 28),
    "xe-lpg": Generation(8, False, 1 << 28),
    "alchemist": Generation(8, True, 1 << 29, (64,)),
    "ponte-vecchio": Generation(16, True, 1 << 31),
    "battlemage": Generation(16, True, 1 << 31),
    "xe2": Generation(16, True, 1 << 31),
    "xe3": Generation(16, True, 1 << 31),
    "unknown": Generation(8, False, 1 << 28),
}


def decode_version(version: int) -> tuple[int, int]:
    """The architecture and release in CL_DEVICE_IP_VERSION_INTEL, such as (20, 1) for the B580."""
    if version >> 22:
        return version >> 22, version >> 14 & 0xFF
    # Drivers up to 2022 give a byte each to the generation, a family of its own numbering, and "discrete".
    major, family, discrete = version >> 16, version >> 8 & 0xFF, version & 0xFF
    return major, {7: 55 if discrete else 70, 8: 60}.get(family, 0)


def gpu_architecture(major: int, release: int) -> str:
    if major == 12:
        generations = ((55, "xe-lp"), (60, "alchemist"), (70, "ponte-vecchio"))
        return next((name for limit, name in generations if release < limit), "xe-lpg")
    if major == 20:
        return "battlemage" if release < 4 else "xe2"
    return "xe3" if major >= 30 else "unknown"


def fused_head_size(architecture: str, xmx: bool, driver: str = "") -> int:
    """oneDNN's fused attention is made of micro-kernels, which drivers are only sure to take from 24.22 on."""
    release = re.match(r"(\d\d)\.(\d+)\.\d+$", driver)
    if release and (int(release[1]), int(release[2])) < (24, 22):
        return 0
    if not xmx:
        return 256 if architecture == "xe-lpg" else 0
    return 576 if GENERATIONS[architecture].sub_group == 16 else 512


def gpu_facts(name: str, architecture: str, compute_units: int, memory_bytes: int, discrete: bool) -> DeviceFacts:
    """A GPU as its generation has it. `compute_units` counts vector engines."""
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
        max_flops_per_launch=compute_units * generation.flops_a_call_and_unit,
        fused_head_size=fused_head_size(architecture, generation.xmx),
        unfused_head_sizes=generation.unfused_head_sizes,
    )
    return DeviceFacts(hardware)


def _card(name: str, architecture: str, compute_units: int, gib: int) -> DeviceFacts:
    # The driver keeps about a twentieth of a card's memory.
    return gpu_facts(f"Intel Arc {name}", architecture, compute_units, (gib << 30) * 19 // 20, discrete=True)


CARDS = {
    "a770": _card("A770", "alchemist", 512, 16),
    "b580": _card("B580", "battlemage", 160, 12),
    "b50": _card("Pro B50", "battlemage", 128, 16),
    "b60": _card("Pro B60", "battlemage", 160, 24),
    "b70": _card("Pro B70", "battlemage", 256, 32),
}
