"""The base class of the test cases, and the checks that judge a case's result."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import ClassVar

import numpy as np

from graphs.tuning.errors import nmse, why_wrong
from sycl_backend import CommandGraph, Device, ExecutableGraph

# These are the limits on a result's normalized mean squared error (NMSE).
NARROW_NMSE = 5e-4  # For attention and matmul whose operands are narrower than f32.
F32_ATTENTION_NMSE = 1e-5
NMSE = 1e-7  # For everything else.


class Mismatch(Exception):
    """The device's result is wrong."""


@dataclass(frozen=True)
class Workload:
    """An operation that is ready to be timed, with the work that one run does."""

    run: Callable[[], object]
    """Runs the operation once, and returns when the device has finished."""
    flops: int
    nbytes: int
    """The number of bytes that a run must read."""


@dataclass(frozen=True)
class Case(ABC):
    """One operation with one set of parameters.

    A subclass's fields are the parameters. Their names are printed, and users select cases by them with `-p`, so they
    follow test-backend-ops where it has the same parameter.
    """

    OP: ClassVar[str]
    """The operation's name, which is ggml's where ggml has the operation."""

    @property
    def params(self) -> str:
        """The parameters as `name=value,...`, with booleans as 0 and 1."""
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        return ",".join(f"{name}={int(value) if isinstance(value, bool) else value}" for name, value in values)

    def __str__(self) -> str:
        return f"{self.OP}({self.params})"

    def rng(self) -> np.random.Generator:
        """Return a generator that is seeded by the parameters, so that a case has the same data when it runs alone."""
        return np.random.default_rng(zlib.crc32(str(self).encode()))

    def why_unsupported(self, device: Device) -> str | None:
        return None

    @abstractmethod
    def check(self, device: Device) -> str:
        """Run the case, and return a short note for the output. Raise `Mismatch` if the result is wrong."""

    def workload(self, device: Device) -> Workload:
        """Prepare the case for the perf mode."""
        raise NotImplementedError(f"{self.OP} has no perf cases")


def run(device: Device, graph: CommandGraph) -> None:
    """Run a graph once, and wait for it."""
    ExecutableGraph(device, graph).run()
    device.wait()


def require_close(what: str, got: np.ndarray, want: np.ndarray, limit: float) -> str:
    """Check the NMSE of the whole result and of each row, and return a note. Any NaN or infinity is a `Mismatch`."""
    if got.shape != want.shape:
        raise Mismatch(f"{what} has shape {got.shape}, not {want.shape}")
    if not np.isfinite(got).all():
        raise Mismatch(f"{what} has {np.count_nonzero(~np.isfinite(got))} values that are not finite")
    if error := why_wrong(got, want, limit):
        raise Mismatch(f"{what} has {error}")
    return f"NMSE {nmse(got, want):.0e}"


def require_equal(what: str, got: np.ndarray, want: np.ndarray) -> str:
    """Check that every value is equal, and return a note."""
    if not np.array_equal(got, want):
        raise Mismatch(f"{what} differs in {np.count_nonzero(got != want)} of {want.size} places")
    return "exact"
