"""Remembering how each fast kernel did in its trial on a device and driver."""

import contextlib
import hashlib
import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from importlib import metadata

from sycl_backend import system
from sycl_backend.device import Device
from sycl_backend.program import launch_text
from sycl_backend.source import Kernel

_PASSED = "passed"


def _fingerprint(device: Device, variant: str, kernels: Iterable[Kernel]) -> str:
    """A new driver, oneDNN or kernel is tried afresh."""
    facts = device.facts
    parts = variant, facts.name, facts.driver, metadata.version("onednn"), *(launch_text(facts, k)[0] for k in kernels)
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def judge(device: Device, variant: str, kernels: Iterable[Kernel], find_fault: Callable[[], str | None]) -> None:
    """Try `variant`, unless that was done before. If it has a fault, warn, and reject it in the device's facts."""
    path = system.cache_folder() / "trials" / _fingerprint(device, variant, kernels)
    try:
        verdict = path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        verdict = ""
    if not verdict:
        verdict = find_fault() or _PASSED
        with contextlib.suppress(OSError):  # without a cache folder, each process makes its own trials
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(f".{os.getpid()}")
            partial.write_text(verdict, encoding="utf-8")
            partial.replace(path)
    if verdict != _PASSED:
        device.facts = replace(device.facts, rejected=device.facts.rejected | {variant})
        warnings.warn(
            f"on {device.facts.name}, {variant} is replaced by a plainer and slower kernel: {verdict}. Please report "
            f"this with the file from 'syclama-test-ops --report FILE'. To try it again, delete {path}",
            stacklevel=2,
        )
