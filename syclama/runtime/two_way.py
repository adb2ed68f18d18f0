"""Where a prompt may be cut, if it has spans whose tokens attend to each other both ways, as an image's do in Gemma.

Each token of such a span depends on all the others. So a batch has all of the span or none of it, and a cache never
goes on from inside it. The kernels know of one span for each sequence, so a batch also ends before a sequence's second.
"""

from collections.abc import Iterable
from typing import Protocol


class _Span(Protocol):
    @property
    def start(self) -> int: ...
    @property
    def end(self) -> int: ...
    @property
    def is_two_way(self) -> bool: ...


class TwoWaySpans:
    """The two-way ones among some spans. A "cut" is a number of tokens: those before it go apart from the others."""

    def __init__(self, spans: Iterable[_Span] = ()) -> None:
        """The spans are in order, and do not overlap."""
        self.ranges = [range(span.start, span.end) for span in spans if span.is_two_way and span.start < span.end]

    @property
    def longest(self) -> int:
        return max(map(len, self.ranges), default=0)

    def _around(self, cut: int) -> range:
        """Return the span that `cut` would divide, or else an empty range at `cut`."""
        return next((span for span in self.ranges if span.start < cut < span.stop), range(cut, cut))

    def round_down(self, cut: int) -> int:
        """Move a cut that would divide a span to its start."""
        return self._around(cut).start

    def round_up(self, cut: int) -> int:
        """Move a cut that would divide a span to its end."""
        return self._around(cut).stop

    def length_at(self, start: int) -> int:
        """Return the length of the span that begins at `start`, or 0 if none does."""
        return next((len(span) for span in self.ranges if span.start == start), 0)

    def batch_end(self, start: int, end: int) -> int:
        """Return the last cut, up to `end`, at which a batch from `start` may end."""
        later = [span for span in self.ranges if span.start >= start]
        if len(later) > 1:
            end = min(end, later[1].start)
        return self.round_down(end)
