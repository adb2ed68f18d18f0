"""What a device puts on its queue. There are two ways: OpenCL, and dpctl for a caller's Level Zero context."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from sycl_backend.memory import Pointer

Value = Any  # a Pointer, a ctypes scalar, or None for a pointer that the kernel will not follow


class Event(Protocol):
    """Each method raises if the device has failed."""

    def wait(self) -> None: ...
    def is_complete(self) -> bool: ...
    def seconds(self) -> float: ...


class Invocation(NamedTuple):
    program: Any
    entry: str
    values: Sequence[Value]
    work_items: int
    group_size: int


class BuildFailure(Exception):
    """The message is the compiler's log."""


class Commands(Protocol):
    """They run in the order in which they are given."""

    divides_exactly: bool

    def compile(self, text: str, options: str) -> tuple[Any, bytes]:
        """A program, and a binary from which `load` makes it again."""

    def load(self, binary: bytes, options: str) -> Any: ...

    def bind(self, invocation: Invocation) -> Any:
        """A call for `submit`, with its arguments set."""

    def submit(self, calls: Sequence[Any]) -> Event:
        """The event is the last call's."""

    def copy(self, target: Pointer, source: Pointer, nbytes: int) -> Event: ...

    def mark(self) -> Event:
        """An event for all that is queued, oneDNN's work included."""

    def finish(self) -> None: ...
