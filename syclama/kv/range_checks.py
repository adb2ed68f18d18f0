"""Checks on the device that a call's inputs and results are finite. Quantizing would otherwise hide a NaN."""

from collections.abc import Mapping
from math import inf
from typing import NamedTuple

import numpy as np

from graphs.finite import check_rows
from graphs.rows import Rows
from sycl_backend import CommandGraph, Device, Error, HostStep, Place
from syclama.kv.transfers import upload


class RangeCheck(NamedTuple):
    """Rows that must hold no NaN and no magnitude of `limit` or more, and the error's message if they do."""

    rows: Rows
    message: str
    limit: float = inf


def check_ranges(graph: CommandGraph, *checks: RangeCheck) -> list[Error]:
    """Add `checks` to `graph`, and return an empty list. Once the graph has run, it has an error for each failure."""
    errors: list[Error] = []
    flags = upload(graph, "flags", np.zeros(len(checks), np.int32))
    for index, check in enumerate(checks):
        check_rows(graph, check.rows, flags.at(4 * index), check.limit)

    def collect_errors(device: Device, places: Mapping[str, Place]) -> None:
        failures = device.read(places["flags"], len(checks), np.int32)
        errors.extend(Error(check.message) for check, failed in zip(checks, failures, strict=True) if failed)

    graph.steps.append(HostStep("download", collect_errors, {"flags": flags}))
    return errors
