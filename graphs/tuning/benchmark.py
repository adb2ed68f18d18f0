"""The interface through which the tuner tests and times an operation, and helpers that make test data.

A *variant* is one kernel, or one oneDNN call, that can do the operation. A *trial* runs a variant on a small case, and
compares its result with NumPy's. A *workload* is a case of the real size, on which the variants are timed. Some rows of
its result are compared too.

A device's *facts* are its hardware, what tuning has found, and any overrides. Operations choose their variants by them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from graphs.rows import ROW_STEP, Rows
from sycl_backend import Buffer, CommandGraph, Device, DeviceFacts, TuningKey, round_up

# These limit the normalized mean squared error (NMSE) of kernels with 8- or 16-bit operands, and with f32 operands.
LOW_PRECISION_NMSE = 5e-4
F32_NMSE = 1e-6
# This stands in for a variant's name when the operation's simple fallback kernel is meant.
PLAIN = "the plain kernel"
# A workload's tokens repeat after this many, and this many of them are checked. Both are prime, to suit no tile size.
DISTINCT_TOKENS = 37
_SAMPLED_TOKENS = 13


class Expected(NamedTuple):
    """After a run, `rows` on the device must match the float64 `values`, with an NMSE of at most `limit`."""

    rows: Rows
    values: np.ndarray
    limit: float
    sample: Sequence[int] | None = None
    """If this is given, `values` has only the rows with these numbers."""


class Workload(NamedTuple):
    """A case to time. `record(graph, variant)` adds it to a graph. It does `flops`, and must read `nbytes`."""

    record: Callable[[CommandGraph, str], None]
    flops: float
    nbytes: float
    expected: list[Expected]


class Benchmark(ABC):
    """One operation at one shape, which several variants can do.

    Subclasses are frozen dataclasses. Equal benchmarks share their trials, and those with one `key` share timings.
    """

    is_choice_of_kernels = True
    """It is False if the variants are whole attention paths. Those need no trial, as their kernels have their own."""
    is_always_timed = False
    """It is timed even with a lone variant, since planning needs its rate."""

    @property
    def depends_on_size(self) -> bool:
        """Whether the real size can run other code than the trial does. The chosen variant then runs the workload."""
        return False

    @property
    def timed_tokens(self) -> int:
        """The workload's batch size, if that follows the user's. A timing of a smaller batch is done again."""
        return 0

    @property
    @abstractmethod
    def key(self) -> TuningKey:
        """The key with which the operation asks `DeviceFacts.pick` for the fastest variant."""

    @abstractmethod
    def variants(self, facts: DeviceFacts) -> list[str]:
        """Name the variants that fit the device. Until they are timed, the first is used."""

    def has_plain_kernel(self, facts: DeviceFacts) -> bool:
        """Tell whether there is a fallback for the case that all variants fail."""
        return facts.hardware.family == "gpu"

    def facts_forcing(self, facts: DeviceFacts, variant: str) -> DeviceFacts:
        """Change `facts` so that the operation has no choice but `variant`."""
        if variant == PLAIN:
            return facts.with_overrides(only_variant="", matmul=None)
        return facts.with_overrides(only_variant=variant)

    def kernel_of(self, facts: DeviceFacts, variant: str) -> str:
        """Name the kernel that is to blame if `variant` fails. Only for an attention path is that another name."""
        return variant

    def trial(self, device: Device, graph: CommandGraph) -> list[Expected]:
        """Record a small case in `graph`, whose facts force one variant, and return what it must compute."""
        raise NotImplementedError

    def workload(self, device: Device) -> Workload | None:
        """Prepare a case of the real size, or return None if there is nothing to time."""
        return None


def upload_rows(device: Device, values: np.ndarray, padded: bool = True) -> Rows:
    """Upload a matrix as f32. With `padded`, each row is filled with zeros to the stride that kernels expect."""
    return upload_repeated(device, values, len(values), padded)


def upload_repeated(device: Device, values: np.ndarray, count: int, padded: bool = True) -> Rows:
    """Like `upload_rows`, but make `count` rows, by repeating those of `values` as often as that takes."""
    width = values.shape[1]
    stride = round_up(width, ROW_STEP) if padded else width
    start = np.pad(values[:count].astype(np.float32), ((0, 0), (0, stride - width)))
    buffer = device.buffer(start.itemsize * count * stride)
    device.write(buffer, start)
    repeat_start(device, buffer, start.nbytes)
    return Rows(buffer.at(0), count, width, stride)


def sample_of(n_tokens: int) -> np.ndarray:
    """Choose a few tokens of a workload to check, from the first to the last."""
    return np.unique(np.linspace(0, n_tokens - 1, _SAMPLED_TOKENS).astype(int))


def random_normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def repeat_start(device: Device, buffer: Buffer, nbytes: int) -> None:
    """Fill `buffer` with copies of its first `nbytes`, which is much quicker than making more random data."""
    while nbytes < buffer.nbytes:
        device.copy(buffer.at(nbytes), buffer, min(nbytes, buffer.nbytes - nbytes))
        nbytes *= 2
