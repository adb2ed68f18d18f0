"""Finds and opens the cards among which one process divides a model's layers."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from sycl_backend import Backend, Device, DeviceFacts, Error

NameOrFacts = TypeVar("NameOrFacts")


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


def open_cards(backend: Backend, names: Sequence[str | Device | None], threads: int | None) -> list[Card]:
    """Open the named devices. Each further mention of the CPU gets a context of its own, as another card would have."""
    if isinstance(names[0], Device):
        return [Card(names[0].facts, names[0])]
    found = [backend.select(None if name is None else str(name)) for name in names]
    labels = [each.label for each in found]
    cards = []
    for index, each in enumerate(found):
        n_later_mentions = labels[index + 1 :].count(each.label)
        if n_later_mentions and each.facts.hardware.kind != "cpu":
            raise Error(f"-dev names {each.label} more than once; `syclama devices` lists the cards")
        device = backend.open(each.label, threads, context_number=n_later_mentions)
        cards.append(Card(device.facts, device))
    return cards


def with_a_share(cards: Sequence[NameOrFacts], shares: Sequence[float]) -> Sequence[NameOrFacts]:
    """Return the cards to which `-ts` gives any layers. Without `shares`, all get some."""
    if not shares:
        return cards
    n_cards = len(cards)
    if any(shares[n_cards:]):
        there = "is one device" if n_cards == 1 else f"are {n_cards} devices"
        raise Error(f"-ts has {len(shares)} shares, and there {there}; give one for each device of -dev")
    return [card for card, share in zip(cards, shares, strict=False) if share]
