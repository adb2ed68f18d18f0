"""The interface to a device's command queue.

`OpenClCommands` implements it for most uses. `SyclCommands` implements it for a caller's Level Zero context.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from sycl_backend.memory import Pointer


class Scalar(NamedTuple):
    """A kernel argument that is passed by value. `c_type` is int, long, ulong or float, as OpenCL C names them."""

    c_type: str
    value: Any


# None stands for a pointer that the kernel will not follow.
Value = Pointer | Scalar | None


class Event(Protocol):
    """The completion of a queued command. Each method raises if the device has failed."""

    def wait(self) -> None: ...

    def is_complete(self) -> bool: ...

    def seconds(self) -> float:
        """Wait for the command, and return how long it ran. The queue must have profiling enabled."""


class Invocation(NamedTuple):
    """One launch of the entry point `entry` of a built program, over a one-dimensional range."""

    program: Any
    entry: str
    values: Sequence[Value]
    work_items: int
    group_size: int


class BuildFailure(Exception):
    """A program did not build. The message is the compiler's log."""


class Commands(Protocol):
    """An in-order queue: commands run in the order in which they are submitted."""

    divides_exactly: bool
    """Whether the device can round f32 division and square roots correctly."""

    def compile(self, text: str, options: str) -> tuple[Any, bytes]:
        """Build OpenCL C. Return the program, and a binary from which `load` makes it again."""

    def load(self, binary: bytes, options: str) -> Any:
        """Make a program from a binary that `compile` returned."""

    def bind(self, invocation: Invocation) -> Any:
        """Set a launch's arguments, and return a call that can be submitted any number of times."""

    def submit(self, calls: Sequence[Any]) -> Event:
        """Queue the calls, and return the last one's event."""

    def copy(self, target: Pointer, source: Pointer, nbytes: int, after: Sequence[Any] = ()) -> Event:
        """Queue a copy. It also waits for the events in `after`, which may be another queue's."""

    def wait_on_device(self, events: Sequence[Any]) -> Event:
        """Make all later commands wait for `events`, which may be another queue's. The host does not wait."""

    def touch(self, memory: Pointer) -> bool:
        """Copy a byte within an allocation, and wait. Return False if the device has no room to hold the allocation."""

    def mark(self) -> Event:
        """Return an event for all that is queued so far, oneDNN's work included."""

    def finish(self) -> None:
        """Wait until the queue is empty."""
