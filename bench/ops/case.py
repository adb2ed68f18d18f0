"""What a test case is, and how its result is judged."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import ClassVar

import numpy as np

from graphs.tuning.errors import nmse, why_wrong
from sycl_backend import CommandGraph, Device, ExecutableGraph

NARROW_NMSE = 5e-4  # for attention and matmul whose operands are narrower than f32
F32_ATTENTION_NMSE = 1e-5
NMSE = 1e-7  # for all else


class Mismatch(Exception):
    """The device's result is wrong."""


@dataclass(frozen=True)
class Workload:
    """Something to time: it returns when the device is done."""

    run: Callable[[], object]
    flops: int
    nbytes: int  # that it must read


@dataclass(frozen=True)
class Case(ABC):
    OP: ClassVar[str]

    @property
    def params(self) -> str:
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        return ",".join(f"{name}={int(value) if isinstance(value, bool) else value}" for name, value in values)

    def __str__(self) -> str:
        return f"{self.OP}({self.params})"

    def rng(self) -> np.random.Generator:
        """Seeded by the case alone, so that it gets the same data when it is run again by itself."""
        return np.random.default_rng(zlib.crc32(str(self).encode()))

    def why_unsupported(self, device: Device) -> str | None:
        return None

    @abstractmethod
    def check(self, device: Device) -> str:
        """Raise Mismatch, or return a note on what ran."""

    def workload(self, device: Device) -> Workload:
        raise NotImplementedError(f"{self.OP} has no perf cases")


def run(device: Device, graph: CommandGraph) -> None:
    ExecutableGraph(device, graph).run()
    device.wait()


def require_close(what: str, got: np.ndarray, want: np.ndarray, limit: float) -> str:
    """Compare by normalized mean squared error, as a whole and row by row. Any NaN or infinity fails."""
    if got.shape != want.shape:
        raise Mismatch(f"{what} has shape {got.shape}, not {want.shape}")
    if not np.isfinite(got).all():
        raise Mismatch(f"{what} has {np.count_nonzero(~np.isfinite(got))} values that are not finite")
    if error := why_wrong(got, want, limit):
        raise Mismatch(f"{what} has {error}")
    return f"NMSE {nmse(got, want):.0e}"


def require_equal(what: str, got: np.ndarray, want: np.ndarray) -> str:
    if not np.array_equal(got, want):
        raise Mismatch(f"{what} differs in {np.count_nonzero(got != want)} of {want.size} places")
    return "exact"
