"""Finds and opens the cards among which one process divides a model's layers."""

from collections.abc import Sequence
from typing import NamedTuple

from sycl_backend import Backend, Device, DeviceFacts, Error


class Card(NamedTuple):
    """One of those cards. The CPU device may stand in for one."""

    facts: DeviceFacts
    device: Device | None = None
    """It is None for a card that is only planned for."""

    def free_bytes(self) -> int:
        return self.device.free_bytes() if self.device else self.facts.hardware.memory_bytes


def discrete_cards(backend: Backend) -> tuple[str, ...]:
    """Return the labels of the machine's discrete cards, the best first."""
    return tuple(found.label for found in backend.devices if found.facts.hardware.discrete)


def open_cards(backend: Backend, names: Sequence[str], threads: int | None) -> list[Card]:
    """Open the named devices. Each further mention of the CPU gets a context of its own, as another card would have."""
    found = [backend.select(name) for name in names]
    labels = [each.label for each in found]
    cards = []
    for index, each in enumerate(found):
        n_later_mentions = labels[index + 1 :].count(each.label)
        if n_later_mentions and each.facts.hardware.kind != "cpu":
            raise Error(f"-dev names {each.label} more than once; `syclama devices` lists the cards")
        device = backend.open(each.label, threads, context_number=n_later_mentions)
        cards.append(Card(device.facts, device))
    return cards


def check_shares(shares: Sequence[float], n_cards: int) -> None:
    """Refuse a `-ts` that gives layers to a card that is not there."""
    if any(shares[n_cards:]):
        there = "is one device" if n_cards == 1 else f"are {n_cards} devices"
        raise Error(f"-ts has {len(shares)} shares, and there {there}; give one for each device of -dev")
