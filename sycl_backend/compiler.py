"""Builds kernels into programs. Binaries are cached on disk, and each device keeps its recent programs in memory.

The cpu family of kernels puts many kernels into one program, so that one launch can run them all. The gpu family has
one program for each kernel.
"""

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

MAX_CACHE_BYTES = 256 << 20
_MAX_PROGRAMS_IN_MEMORY = 128
_MAX_BUILD_THREADS = 4


class Source(NamedTuple):
    """A program's OpenCL C text, the name of its entry point, and its build options."""

    text: str
    entry: str
    options: str


class Program(NamedTuple):
    """A built program. `built` is the object that `Commands` returned, and `numbers` gives each kernel's index."""

    built: Any
    entry: str
    numbers: dict[Kernel, int]


def target_of(facts: DeviceFacts) -> str:
    """Describe all that a binary depends on, apart from its source and options."""
    hardware = facts.hardware
    parts = [hardware.name, hardware.architecture, hardware.driver]
    if hardware.kind == "cpu":
        # CPUs of one name can differ in their features, and CL_CONFIG variables steer the CPU's compiler.
        variables = [f"{name}={value}" for name, value in os.environ.items() if name.startswith("CL_CONFIG")]
        parts += sorted([*host_os.cpu_flags(), *variables])
    return " ".join(parts)


def _build_error(device_name: str, entry: str, log: str) -> Error:
    """Make a one-line error from the first error in a compiler's log. The others become a note."""
    errors = [line for line in log.splitlines() if "error" in line.lower()]
    cause = errors[0] if errors else "it gave no reason"
    error = Error(f"the driver of {device_name} could not build the kernel {entry}: {cause}")
    error.add_note("\n".join(errors[1:]))
    return error


class Compiler:
    """Builds programs, and caches up to `limit` bytes of their binaries in `folder`."""

    def __init__(self, folder: Path, limit: int = MAX_CACHE_BYTES) -> None:
        self._disk_cache = DiskCache(folder, limit)

    def source(self, facts: DeviceFacts, kernels: Sequence[Kernel], divides_exactly: bool) -> Source:
        """Generate the program for `kernels`. In the gpu family there must be exactly one."""
        options = program.build_options(facts, kernels[0], divides_exactly)
        if facts.hardware.family == "cpu":
            return Source(program.tape_text(facts, kernels), program.TAPE_ENTRY, options)
        text, entry = program.launch_text(facts, *kernels)
        return Source(text, entry, options)

    def build(self, commands: Commands, facts: DeviceFacts, kernels: Sequence[Kernel]) -> Program:
        source = self.source(facts, kernels, commands.divides_exactly)
        numbers = {kernel: number for number, kernel in enumerate(kernels)}
        return Program(self.build_source(commands, facts, source), source.entry, numbers)

    def build_source(self, commands: Commands, facts: DeviceFacts, source: Source) -> Any:
        """Load a program from the disk cache, or else compile it."""
        text, entry, options = source
        key = digest(without_layout(text), options, target_of(facts))
        if binary := self._disk_cache.get(key):
            # If the driver no longer accepts the binary, it is built again.
            with contextlib.suppress(BuildFailure):
                return commands.load(binary, options)
        try:
            built, binary = commands.compile(text, options)
        except BuildFailure as failure:
            raise _build_error(facts.hardware.name, entry, str(failure)) from None
        self._disk_cache.put(key, binary)
        return built


class Programs:
    """One device's built programs, in a least-recently-used cache."""

    def __init__(self, compiler: Compiler, commands: Commands, facts: DeviceFacts) -> None:
        self._compiler = compiler
        self._commands = commands
        self._facts = facts
        self._recent: OrderedDict[frozenset[Kernel], Program] = OrderedDict()
        self._lock = threading.RLock()

    def _build(self, kernels: Sequence[Kernel]) -> Program:
        return self._compiler.build(self._commands, self._facts, kernels)

    def _remember(self, built: Program) -> Program:
        key = frozenset(built.numbers)
        self._recent[key] = built
        self._recent.move_to_end(key)
        if len(self._recent) > _MAX_PROGRAMS_IN_MEMORY:
            self._recent.popitem(last=False)
        return built

    def _find(self, kernels: frozenset[Kernel]) -> Program | None:
        if self._facts.hardware.family == "gpu":
            return self._recent.get(kernels)
        # On a CPU, any program that has all of these kernels will do.
        return next((self._recent[key] for key in reversed(self._recent) if kernels <= key), None)

    @synchronized
    def clear(self) -> None:
        """Forget all programs. Each is released once no graph uses it, and comes from the disk cache next time."""
        self._recent.clear()

    @synchronized
    def containing(self, kernels: Iterable[Kernel]) -> Program:
        """Return a program with all of `kernels`, and build it if need be. The gpu family takes only one kernel."""
        distinct = list(dict.fromkeys(kernels))
        return self._remember(self._find(frozenset(distinct)) or self._build(distinct))

    @synchronized
    def prepare(self, kernels: Iterable[Kernel]) -> list[Program]:
        """Build all that `kernels` need now.

        In the cpu family, later requests for some of them then share one program. A GPU builds several at a time.
        """
        if self._facts.hardware.family == "cpu":
            return [self.containing(kernels)]
        singles = [[kernel] for kernel in dict.fromkeys(kernels)]
        missing = [single for single in singles if frozenset(single) not in self._recent]
        if self._facts.hardware.kind == "gpu" and len(missing) > 1:
            from concurrent.futures import ThreadPoolExecutor

            with ThreadPoolExecutor(min(_MAX_BUILD_THREADS, os.cpu_count() or 1)) as pool:
                for built in pool.map(self._build, missing):
                    self._remember(built)
        return [self.containing(single) for single in singles]
