"""Everything that planning needs to know of a device: its hardware, what tuning found, and any overrides.

A *variant* is one kernel, or one oneDNN call, that can do an operation. It is known by its name. The *plain* kernel of
an operation is the simple one that runs when no variant is allowed.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from sycl_backend.hardware import Hardware


@dataclass(frozen=True)
class TuningKey:
    """Identifies an operation at one shape. The tuner finds the fastest variant for each key."""

    operation: str
    parameters: tuple[tuple[str, int | str], ...] = ()

    @classmethod
    def of(cls, operation: str, **parameters: int | str | None) -> "TuningKey":
        """Make a key. A parameter that is None, 0 or False does not apply, and is left out."""
        return cls(operation, tuple((name, value) for name, value in parameters.items() if value))

    def __str__(self) -> str:
        listing = ", ".join(name if value is True else f"{name}={value}" for name, value in self.parameters)
        return f"{self.operation} ({listing})"


@dataclass(frozen=True)
class TunedChoices:
    """The part of the tuner's results that decides which variants run."""

    rejected: frozenset[str] = frozenset()
    """These variants gave wrong results or failed on this device."""
    fastest: frozenset[tuple[TuningKey, str]] = frozenset()
    """Each key that was timed is paired with its fastest variant."""
    rates: frozenset[tuple[TuningKey, float]] = frozenset()
    """A few keys, such as the link's, are paired with the bytes or operations a second that were measured."""


@dataclass(frozen=True)
class Overrides:
    """Switches with which tests, the tuner and environment variables force a choice of kernels."""

    matmul: str | None = None
    """With "onednn" or "own", prefill uses only oneDNN's matmul or only our kernels. SYCLAMA_MATMUL sets it."""
    only_variant: str | None = None
    """No other variant may run. The empty string allows none, which leaves the plain kernels."""
    stage_f16: bool = False
    """A CPU prepares oneDNN's operands in FP16 as a GPU does, so that tests can run that code."""


@dataclass(frozen=True)
class DeviceFacts:
    """The input to planning. It is plain, hashable data, so plans need no device and can be cached."""

    hardware: Hardware
    tuning: TunedChoices = TunedChoices()
    overrides: Overrides = Overrides()

    def with_hardware(self, **changes: Any) -> "DeviceFacts":
        return replace(self, hardware=replace(self.hardware, **changes))

    def with_tuning(self, **changes: Any) -> "DeviceFacts":
        return replace(self, tuning=replace(self.tuning, **changes))

    def with_overrides(self, **changes: Any) -> "DeviceFacts":
        return replace(self, overrides=replace(self.overrides, **changes))

    def allows(self, variant: str) -> bool:
        return variant not in self.tuning.rejected and self.overrides.only_variant in (None, variant)

    def pick(self, key: TuningKey, variants: Iterable[str]) -> str | None:
        """Choose the variant that was fastest for `key`, or else the first allowed one. None means the plain kernel."""
        allowed = [variant for variant in variants if self.allows(variant)]
        for variant in allowed:
            if (key, variant) in self.tuning.fastest:
                return variant
        return allowed[0] if allowed else None

    @property
    def staging_type(self) -> str:
        """The data type in which our kernels prepare the operands of oneDNN's attention."""
        return "f16" if self.overrides.stage_f16 else self.hardware.onednn_type
