"""Building kernels into programs, which are kept on disk, and the recent ones in memory."""

import contextlib
import os
import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import host_os
from sycl_backend import program
from sycl_backend.commands import BuildFailure, Commands
from sycl_backend.disk_cache import DiskCache, digest
from sycl_backend.errors import Error
from sycl_backend.facts import DeviceFacts
from sycl_backend.locking import synchronized
from sycl_backend.source import Kernel, without_layout

KEPT_BYTES = 256 << 20
_REMEMBERED_PROGRAMS = 128
_MOST_BUILDERS = 4


class Source(NamedTuple):
    text: str
    entry: str
    options: str


class Program(NamedTuple):
    built: Any  # as its Commands gave it
    entry: str
    numbers: dict[Kernel, int]


def target_of(facts: DeviceFacts) -> str:
    """All that a binary depends on beside its source. CPUs of one name can differ, and variables steer their code."""
    parts = [facts.hardware.name, facts.hardware.architecture, facts.hardware.driver]
    if facts.hardware.kind == "cpu":
        parts += sorted(
            [*host_os.cpu_flags(), *(f"{k}={v}" for k, v in os.environ.items() if k.startswith("CL_CONFIG"))]
        )
    return " ".join(parts)


class Compiler:
    def __init__(self, folder: Path, limit: int = KEPT_BYTES) -> None:
        self._disk_cache = DiskCache(folder, limit)

    def source(self, facts: DeviceFacts, kernels: Sequence[Kernel], divides_exactly: bool) -> Source:
        options = program.build_options(facts, kernels[0], divides_exactly)
        if facts.hardware.family == "cpu":
            return Source(program.tape_text(facts, kernels), "run_tape", options)
        return Source(*program.launch_text(facts, *kernels), options)

    def build(self, commands: Commands, facts: DeviceFacts, kernels: Sequence[Kernel]) -> Program:
        text, entry, options = self.source(facts, kernels, commands.divides_exactly)
        key, numbers = (
            digest(without_layout(text), options, target_of(facts)),
            {kernel: n for n, kernel in enumerate(kernels)},
        )
        if binary := self._disk_cache.get(key):
            with contextlib.suppress(BuildFailure):  # the driver no longer takes it
                return Program(commands.load(binary, options), entry, numbers)
        try:
            built, binary = commands.compile(text, options)
        except BuildFailure as log:
            cause, *others = [line for line in str(log).splitlines() if "error" in line.lower()] or [
                "it gave no reason"
            ]
            failure = Error(f"the driver of {facts.hardware.name} could not build the kernel {entry}: {cause}")
            failure.add_note("\n".join(others))
            raise failure from None
        self._disk_cache.put(key, binary)
        return Program(built, entry, numbers)


class Programs:
    """One device's."""

    def __init__(self, compiler: Compiler, commands: Commands, facts: DeviceFacts) -> None:
        self._compiler, self._commands, self._facts = compiler, commands, facts
        self._recent: OrderedDict[frozenset[Kernel], Program] = OrderedDict()
        self._lock = threading.RLock()

    def _build(self, kernels: Sequence[Kernel]) -> Program:
        return self._compiler.build(self._commands, self._facts, kernels)

    def _keep(self, built: Program) -> Program:
        self._recent[key := frozenset(built.numbers)] = built
        self._recent.move_to_end(key)
        if len(self._recent) > _REMEMBERED_PROGRAMS:
            self._recent.popitem(last=False)
        return built

    @synchronized
    def containing(self, kernels: Iterable[Kernel]) -> Program:
        """A program with all of `kernels`: any number of them in the cpu family, one in the gpu family."""
        ordered = list(dict.fromkeys(kernels))
        key = wanted = frozenset(ordered)
        if self._facts.hardware.family == "cpu":
            key = next((key for key in reversed(self._recent) if wanted <= key), wanted)
        return self._keep(self._recent.get(key) or self._build(ordered))

    @synchronized
    def prepare(self, kernels: Iterable[Kernel]) -> list[Program]:
        """Build what `kernels` need now, so that the recordings that use some of them share one program."""
        if self._facts.hardware.family == "cpu":
            return [self.containing(kernels)]
        each = [[kernel] for kernel in dict.fromkeys(kernels)]
        missing = [alone for alone in each if frozenset(alone) not in self._recent]
        if self._facts.hardware.kind == "gpu" and len(missing) > 1:
            from concurrent.futures import ThreadPoolExecutor

            with ThreadPoolExecutor(min(_MOST_BUILDERS, os.cpu_count() or 1)) as builders:
                for built in builders.map(self._build, missing):
                    self._keep(built)
        return [self.containing(alone) for alone in each]
