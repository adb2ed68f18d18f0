"""Decides which expert lies in which slot of the card's cache. It touches no device, so a replay can use it too."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

MISSING = -1
# Each time a layer runs, at most this many of its misses are copied in. More would raise the hit rate a little, but a
# copy takes as much of the host's memory bandwidth as a miss does.
COPIES_PER_LAYER = 1
MAX_COPIES = 4  # While so many copies have yet to end, no other starts. So a slow link never delays a token.

_Key = tuple[int, int]  # These are a layer and one of its experts.
# This takes an expert, its slot, and a number below MAX_COPIES that no other copy under way has. It returns a function
# that tells whether the expert has arrived.
StartCopy = Callable[[int, int, int], Callable[[], bool]]


class _Copy(NamedTuple):
    number: int
    has_arrived: Callable[[], bool]


class ExpertSlots:
    """The slots that some layers share. The least recently used expert makes room for a new one.

    A slot that is being filled is neither handed to a kernel nor given to another expert.
    """

    def __init__(self, n_slots: int) -> None:
        self._free = list(reversed(range(n_slots)))
        self._slots: OrderedDict[_Key, int] = OrderedDict()  # The least recently used comes first.
        self._arriving: dict[_Key, _Copy] = {}  # These copies end in this order.

    def look_up(self, layer: int, experts: Sequence[int]) -> list[int]:
        """Return the slot of each of `experts`, or MISSING, and count them as used."""
        for key, copy in list(self._arriving.items()):
            if not copy.has_arrived():
                break
            del self._arriving[key]
        slots = []
        for expert in experts:
            key = (layer, expert)
            if key in self._slots:
                self._slots.move_to_end(key)
            slots.append(MISSING if key in self._arriving else self._slots.get(key, MISSING))
        return slots

    def admit(self, layer: int, experts: Sequence[int], start_copy: StartCopy) -> int:
        """Start to copy in the first misses among `experts`, which were just looked up. Return how many."""
        keys = dict.fromkeys((layer, expert) for expert in experts)
        missing = [key for key in keys if key not in self._slots and key not in self._arriving]
        n_started = 0
        for key in missing[: min(COPIES_PER_LAYER, MAX_COPIES - len(self._arriving))]:
            if not self._free:
                oldest = next(iter(self._slots), None)
                if oldest is None or oldest in keys or oldest in self._arriving:
                    break
                self._free.append(self._slots.pop(oldest))
            # Ctrl-C between these lines may lose the slot, but never gives an expert one that lacks its weights.
            slot = self._free.pop()
            number = min(set(range(MAX_COPIES)).difference(copy.number for copy in self._arriving.values()))
            self._arriving[key] = _Copy(number, start_copy(key[1], slot, number))
            self._slots[key] = slot
            n_started += 1
        return n_started
