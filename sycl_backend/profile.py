"""Device time by operation."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from sycl_backend.commands import Event

WAITING = "waiting inside a launch"


class Profile:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.launches = 0
        # For each tape that was played, and each of its tickets: those that it waits for, by count, and its cycles.
        self.tickets: list[tuple[np.ndarray, np.ndarray]] = []

    def add_event(self, event: Event, shares: Iterable[tuple[str, float]]) -> None:
        """Divide a launch's time among operations. What they leave, workers spent waiting for each other."""
        whole = left = event.seconds()
        for name, share in shares:
            self.seconds[name] += whole * share
            left -= whole * share
        if left > 0:
            self.seconds[WAITING] += left
        self.launches += 1
