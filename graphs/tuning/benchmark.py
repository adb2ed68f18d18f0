"""What the tuner needs to know of something that several kernels can do."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from graphs.rows import ROW_STEP, Rows
from sycl_backend import Buffer, CommandGraph, Device, DeviceFacts, TuningKey, round_up

NARROW_NMSE, F32_NMSE = 5e-4, 1e-6
PLAIN = "the plain kernel"  # what runs when no variant is allowed


class Expected(NamedTuple):
    rows: Rows
    values: np.ndarray  # from the host, in float64
    limit: float  # of the normalized mean squared error


class Workload(NamedTuple):
    record: Callable[[CommandGraph, str], None]  # a variant
    flops: float
    nbytes: float  # that it must read


class Benchmark(ABC):
    """Equal contests share their trials, and contests of one name their timings."""

    is_choice_of_kernels = True  # and not of paths, whose kernels have contests of their own

    @property
    @abstractmethod
    def key(self) -> TuningKey:
        """As the operation gives it to `DeviceFacts.pick`."""

    @abstractmethod
    def variants(self, facts: DeviceFacts) -> list[str]: ...

    def has_plain_kernel(self, facts: DeviceFacts) -> bool:
        return facts.hardware.family == "gpu"

    def forcing(self, facts: DeviceFacts, variant: str) -> DeviceFacts:
        return (
            facts.with_overrides(only_variant="", matmul=None)
            if variant == PLAIN
            else facts.with_overrides(only_variant=variant)
        )

    def trial(self, device: Device, graph: CommandGraph) -> list[Expected]:
        """Record a small case."""
        raise NotImplementedError

    def workload(self, device: Device) -> Workload | None:
        """A case of a real size, or None if there is nothing to time."""
        return None


def upload_rows(device: Device, values: np.ndarray, padded: bool = True) -> Rows:
    count, width = values.shape
    stride = round_up(width, ROW_STEP) if padded else width
    buffer = device.upload(np.pad(values.astype(np.float32), ((0, 0), (0, stride - width))))
    return Rows(buffer.at(0), count, width, stride)


def normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def repeat_start(device: Device, buffer: Buffer, nbytes: int) -> None:
    """Fill `buffer` with copies of its first `nbytes`."""
    while nbytes < buffer.nbytes:
        device.copy(buffer.at(nbytes), buffer, min(nbytes, buffer.nbytes - nbytes))
        nbytes *= 2
