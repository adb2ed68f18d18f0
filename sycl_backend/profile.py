"""Adds up device time by kernel, for the benchmarks' --profile."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from sycl_backend.commands import Event

WAITING = "waiting inside a launch"


class Profile:
    """The time that a device has spent in each kernel, and the number of OpenCL launches."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.launches = 0
        # A CPU runs many kernels in one launch, cut into ranges of tasks that are called tickets. Each such launch adds
        # two arrays here: how many earlier tickets each ticket waits for, and how many cycles it took.
        self.tickets: list[tuple[np.ndarray, np.ndarray]] = []

    def add_event(self, event: Event, fractions: Iterable[tuple[str, float]]) -> None:
        """Divide one launch's time among kernels. Any remainder is time that CPU threads waited for each other."""
        total = event.seconds()
        remainder = total
        for name, fraction in fractions:
            self.seconds[name] += total * fraction
            remainder -= total * fraction
        if remainder > 0:
            self.seconds[WAITING] += remainder
        self.launches += 1
