"""What sets Intel's GPU generations apart, and the cards that `syclama plan` knows by name."""

import re
from typing import NamedTuple

from sycl_backend.errors import Error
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


def _usable_bytes(gib: int) -> int:
    # The driver keeps about a twentieth of a card's memory.
    return (gib << 30) * 19 // 20


def _card(name: str, architecture: str, compute_units: int, gib: int) -> DeviceFacts:
    return gpu_facts(f"Intel Arc {name}", architecture, compute_units, _usable_bytes(gib), discrete=True)


ARC_CARDS = {
    "a310": _card("A310", "alchemist", compute_units=96, gib=4),
    "a380": _card("A380", "alchemist", compute_units=128, gib=6),
    "a580": _card("A580", "alchemist", compute_units=384, gib=8),
    "a750": _card("A750", "alchemist", compute_units=448, gib=8),
    "a770-8gb": _card("A770 8 GB", "alchemist", compute_units=512, gib=8),
    "a770": _card("A770", "alchemist", compute_units=512, gib=16),
    "a40": _card("Pro A40", "alchemist", compute_units=128, gib=6),
    "a50": _card("Pro A50", "alchemist", compute_units=128, gib=6),
    "a60": _card("Pro A60", "alchemist", compute_units=256, gib=12),
    "b570": _card("B570", "battlemage", compute_units=144, gib=10),
    "b580": _card("B580", "battlemage", compute_units=160, gib=12),
    "b50": _card("Pro B50", "battlemage", compute_units=128, gib=16),
    "b60": _card("Pro B60", "battlemage", compute_units=160, gib=24),
    "b65": _card("Pro B65", "battlemage", compute_units=160, gib=32),
    "b70": _card("Pro B70", "battlemage", compute_units=256, gib=32),
}
# The budget has the figures of these cards, and tests let them stand for all.
CARDS = {name: ARC_CARDS[name] for name in ("a770", "b580", "b50", "b60", "b70")}

_WORDS_AROUND_A_NAME = re.compile(r"\((?:r|tm)\)|intel|arc|pro|graphics|limited edition|[®™]")
_NAME_AND_MEMORY = re.compile(r"([ab])[\s_-]*(\d+)(?:[\s_:(-]+(\d{1,3})\s*(?:g|gi?b)?\)?)?")


def card_named(text: str) -> DeviceFacts:
    """Return the Arc card of a name as people write it, such as `b580`, `Arc Pro B60` or `A770 8GB`."""
    words = _WORDS_AROUND_A_NAME.sub(" ", text.lower()).strip(" _-")
    if match := _NAME_AND_MEMORY.fullmatch(words):
        series, number, gib = match.groups()
        for name, facts in ARC_CARDS.items():
            if gib is None and name == series + number:
                return facts
            has_that_memory = gib and facts.hardware.memory_bytes == _usable_bytes(int(gib))
            if has_that_memory and name.partition("-")[0] == series + number:
                return facts
    raise Error(f"{text!r} is not an Arc card; use one of {', '.join(ARC_CARDS)}")
