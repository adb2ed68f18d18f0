"""Reading the assembly that Intel's GPU compiler dumps: its registers, its spills and its loops."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from sycl_backend import Error

_BLOCK = re.compile(r"// (B\d+):.*Succs:\{(.*?)\}")
_OPCODE = re.compile(r"(?:\([^)]*\))?\s+([a-z][\w.]*)")  # after the predicate, if there is one
_DPAS = re.compile(r"dpasw?\.8x(\d)")


@dataclass(frozen=True)
class Loop:
    opcodes: tuple[str, ...]  # of every block that can lead back to its start, but for those of inner loops
    inner: tuple["Loop", ...]  # in the order of the code

    @property
    def dpas(self) -> float:
        """Its own, in units of dpas.8x8."""
        return sum(int(match[1]) for opcode in self.opcodes if (match := _DPAS.match(opcode))) / 8

    def walk(self) -> Iterator["Loop"]:
        yield self
        for loop in self.inner:
            yield from loop.walk()

    def __str__(self) -> str:
        own = f"{len(self.opcodes)} instructions" + f" with {self.dpas:g} dpas" * bool(self.dpas)
        return f"[{', '.join([own, *map(str, self.inner)])}]"


@dataclass(frozen=True)
class Assembly:
    registers: int
    spilled_bytes: int  # for each thread
    loops: tuple[Loop, ...]  # the outermost


@dataclass
class _Block:
    successors: list[str]
    opcodes: list[str] = field(default_factory=list)


def _read_blocks(text: str) -> dict[str, _Block]:
    blocks: dict[str, _Block] = {}
    current = _Block([])
    for line in text.splitlines():
        if heading := _BLOCK.match(line):
            current = blocks[heading[1]] = _Block(re.findall(r"B\d+", heading[2]))
        elif instruction := _OPCODE.match(line):
            current.opcodes.append(instruction[1])
    return blocks


def _reached(start: str, edges: Mapping[str, list[str]]) -> set[str]:
    seen, waiting = set[str](), [start]
    while waiting:
        fresh = set(edges[waiting.pop()]) - seen
        seen |= fresh
        waiting += fresh
    return seen


def _find_loops(blocks: Mapping[str, _Block], edges: Mapping[str, list[str]]) -> Iterator[tuple[Loop, set[str]]]:
    """Each outermost cycle and its blocks. Labels alone would mislead: the compiler moves rare blocks out of line."""
    backward: dict[str, list[str]] = {name: [] for name in edges}
    for name, successors in edges.items():
        for successor in successors:
            backward[successor].append(name)
    taken = set[str]()
    for name in edges:
        if name in taken or name not in (onward := _reached(name, edges)):
            continue
        members = onward & _reached(name, backward)
        taken |= members
        ordered = [member for member in edges if member in members]
        start = next((member for member in ordered if set(backward[member]) - members), name)
        body = {member: [to for to in edges[member] if to in members and to != start] for member in ordered}
        inner = list(_find_loops(blocks, body))
        own = members.difference(*(nested for _, nested in inner))
        opcodes = tuple(opcode for member in ordered if member in own for opcode in blocks[member].opcodes)
        yield Loop(opcodes, tuple(loop for loop, _ in inner)), members


def read_assembly(text: str) -> Assembly:
    blocks, registers = _read_blocks(text), re.search(r"numGRF=(\d+)", text)
    edges = {name: block.successors for name, block in blocks.items()}
    if not registers or not edges or any(to not in edges for successors in edges.values() for to in successors):
        raise Error("the compiler's assembly lacks some blocks or the register count; its format may have changed")
    spill = re.search(r"^//\.spill size (\d+)", text, re.MULTILINE)
    return Assembly(int(registers[1]), int(spill[1]) if spill else 0, tuple(x for x, _ in _find_loops(blocks, edges)))
