"""Follows the link and the card through a streamed batch, to find how long the card waits for its weights.

It goes by the graph's own steps. A copy starts once the link is free, and the kernels that were queued before it have
ended. A kernel starts once the copies that it needs have ended. The card's memory is assumed to take both at once.
"""

from collections.abc import Callable, Sequence
from itertools import groupby

from bench.budget.cards import HOST_WAIT_SECONDS
from bench.budget.totals import Total, Totals
from sycl_backend import Buffer, HostStep, Pointer
from sycl_backend.command_graph import Step
from syclama.runtime.streaming.buffers import AcquireCopies, StartCopies

WAITING = "waiting for the link"


def uses_link(step: Step) -> bool:
    if not isinstance(step, HostStep):
        return False
    return isinstance(step.action, StartCopies | AcquireCopies) or step.name == "round trip"


class Timeline:
    """The clocks of the card and of the link during one batch, in seconds."""

    def __init__(self, bytes_per_second: float) -> None:
        self._bytes_per_second = bytes_per_second
        self._card = 0.0
        self._link = 0.0
        self._arrivals: dict[Buffer, float] = {}

    def run(self, steps: Sequence[Step], cost: Callable[[list[Step]], Totals]) -> Totals:
        """Add up the next `steps` and the waits among them. `cost` adds up those that do not use the link."""
        totals = Totals()
        for is_link, group in groupby(steps, uses_link):
            if not is_link:
                kernels = cost(list(group))
                totals.add_all(kernels)
                self._card += kernels.seconds
                continue
            before = self._card
            for step in group:
                assert isinstance(step, HostStep)
                self._follow(step)
            totals.add(WAITING, Total(on_memory=self._card - before))
        return totals

    def _send(self, nbytes: int) -> float:
        """Return the time at which a copy that is queued now ends. Each is assumed to take a host's wait to start."""
        self._link = max(self._link, self._card) + HOST_WAIT_SECONDS + nbytes / self._bytes_per_second
        return self._link

    def _follow(self, step: HostStep) -> None:
        if isinstance(step.action, StartCopies):
            for copy in step.action.copies:
                self._arrivals[copy.target.buffer] = self._send(copy.nbytes)
        elif isinstance(step.action, AcquireCopies):
            self._card = max(self._card, *(self._arrivals[buffer] for buffer in step.action.buffers))
        else:  # The CPU looks up embeddings. It is assumed to write them as fast as the link then carries them.
            results = step.arguments["results"]
            assert isinstance(results, Pointer)
            self._card = self._send(2 * results.buffer.nbytes)
