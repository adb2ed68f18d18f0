"""A row of the budget: a kernel, what is declared of its main loop, and the count that follows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bench.budget.assembly import Assembly, Loop
from sycl_backend import CommandGraph, Error, Kernel


class Trips:
    """An inner loop that runs `count` times for each trip of the loop around it, and the loops inside it."""

    def __init__(self, count: float, *inner: "Trips") -> None:
        assert count > 0, "every instruction counts"
        self.count, self.inner = count, inner

    def __str__(self) -> str:
        return f"[{', '.join([f'{self.count:g} trips', *map(str, self.inner)])}]"


@dataclass(frozen=True)
class Pass:
    """One trip of a kernel's main loop, by one sub-group."""

    inner: Sequence[Trips] = ()  # in the order of the code
    nbytes: float = 0  # that it reads of the weights or the cache, where memory is the limit; otherwise XMX is
    dpas: float | None = None  # the dpas.8x8 that its arithmetic needs, as a check of the trips
    loop: int | None = None  # which outermost loop; by default that with the most dpas, and then the longest


@dataclass(frozen=True)
class Row:
    name: str
    kernel: Kernel
    main: Pass | None = None  # without one, only registers and spills are reported


class Count(NamedTuple):
    instructions: float
    dpas: float


def recorded(graph: CommandGraph, prefix: str) -> Kernel:
    """The last kernel of `graph` whose name starts with `prefix`."""
    return [kernel for kernel in graph.kernels if kernel.name.startswith(prefix)][-1]


def _size(loop: Loop) -> tuple[float, int]:
    return sum(part.dpas for part in loop.walk()), sum(len(part.opcodes) for part in loop.walk())


def _matches(loop: Loop, declared: Sequence[Trips]) -> bool:
    pairs = zip(loop.inner, declared, strict=False)
    return len(loop.inner) == len(declared) and all(_matches(inner, trips.inner) for inner, trips in pairs)


def _count(loop: Loop, declared: Sequence[Trips]) -> Count:
    instructions, dpas = float(len(loop.opcodes)), loop.dpas
    for inner, trips in zip(loop.inner, declared, strict=True):
        each = _count(inner, trips.inner)
        instructions, dpas = instructions + trips.count * each.instructions, dpas + trips.count * each.dpas
    return Count(instructions, dpas)


def count_pass(assembly: Assembly, main: Pass) -> Count:
    """Every instruction, whether or not its branch is taken, with inner loops times their trips."""
    if len(assembly.loops) <= (main.loop or 0):
        raise Error(f"the kernel has {len(assembly.loops)} outermost loops, and so not the one that is declared")
    loop = max(assembly.loops, key=_size) if main.loop is None else assembly.loops[main.loop]
    if not _matches(loop, main.inner):
        raise Error(
            f"the main loop is {loop}, but the loops declared in it are {' '.join(map(str, main.inner)) or 'none'}"
        )
    if any(opcode.startswith("call") for part in loop.walk() for opcode in part.opcodes):
        raise Error("the main loop calls a function, whose instructions cannot be counted")
    count = _count(loop, main.inner)
    # For Alchemist the compiler adds a dpas or two of its own, which do no work.
    if main.dpas and not main.dpas <= count.dpas <= 1.25 * main.dpas:
        raise Error(f"a pass has {count.dpas:g} dpas.8x8 by the declared trips, and should have {main.dpas:g}")
    if not main.nbytes and not count.dpas:
        raise Error(f"the main loop {loop} has no dpas, and no bytes are declared")
    return Count(count.instructions, main.dpas or count.dpas)
