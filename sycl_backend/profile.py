"""Device time by operation."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

WAITING = "waiting inside a launch"


class Profile:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.launches = 0

    def add_event(self, event: Any, shares: Iterable[tuple[str, float]]) -> None:
        """Divide a launch's time among operations. What they leave, workers spent waiting for each other."""
        event.wait()
        whole = left = (event.profiling_info_end - event.profiling_info_start) / 1e9
        for name, share in shares:
            self.seconds[name] += whole * share
            left -= whole * share
        if left > 0:
            self.seconds[WAITING] += left
        self.launches += 1
