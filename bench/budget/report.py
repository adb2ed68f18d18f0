"""Runs `syclama-test-ops budget`: it compiles kernels for a card, and prints what their instructions would cost.

Nothing runs on the card. A `Row` is one kernel, and its `main` declares a "pass": one trip of its main loop. XMX is a
vector engine's matrix unit, and dpas is the instruction that drives it.
"""

import csv
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, fields, replace
from functools import cache, partial
from pathlib import Path

from bench.budget import attention, matmul, prefill_attention, selection, sparse_attention
from bench.budget.assembly import Assembly
from bench.budget.cards import CYCLES_PER_DPAS, CYCLES_PER_OTHER, LIMITS
from bench.budget.compiler import compile_kernel, find_ocloc
from bench.budget.rows import Count, Row, count_pass
from sycl_backend import Error
from sycl_backend.generations import CARDS
from syclama.cli.console import say


@dataclass(frozen=True)
class Figures:
    """The result for one kernel. The fields are the columns of CSV and JSON output."""

    card: str
    name: str
    kernel: str
    registers: int | None = None
    spilled_bytes: int | None = None
    """The bytes that each hardware thread spills, including its arrays in private memory."""
    instructions: float | None = None
    """The instructions in one pass of the main loop."""
    per_dpas: float | None = None
    """The instructions for each dpas.8x8, the XMX matrix instruction. This is set if XMX should limit the kernel."""
    per_byte: float | None = None
    """The instructions for each byte that is read. This is set if memory should limit the kernel."""
    computed_share: float | None = None
    """The share of XMX's peak, or of the bandwidth, that the instructions allow. Above 1, they are not the limit."""
    error: str = ""

    def __str__(self) -> str:
        parts = []
        if self.registers is not None:
            parts.append(f"{self.registers} registers, {self.spilled_bytes} bytes spilled")
        if self.per_dpas:
            parts.append(f"{self.instructions:g} instructions a pass, {self.per_dpas:.1f} a dpas.8x8")
            parts.append(f"computed: could feed {self.computed_share:.0%} of XMX's peak")
        elif self.per_byte:
            parts.append(f"{self.instructions:g} instructions a pass, {self.per_byte:.3f} a byte")
            parts.append(f"computed: could keep up with {self.computed_share:.0%} of the memory's bandwidth")
        if self.error:
            parts.append(f"FAIL ({self.error})")
        return f"{self.name}: {'; '.join(parts)}"


def all_rows(card: str) -> list[Row]:
    dense_attention = [*prefill_attention.rows(card), *attention.rows(CARDS[card])]
    return [*matmul.rows(CARDS[card]), *dense_attention, *sparse_attention.rows(card), *selection.rows(CARDS[card])]


def _with_share_of_xmx(figures: Figures, count: Count) -> Figures:
    share = CYCLES_PER_DPAS * count.dpas / count.cycles
    per_dpas = count.instructions / count.dpas
    return replace(figures, instructions=count.instructions, per_dpas=per_dpas, computed_share=share)


def figures_of(card: str, row: Row, assembly: Assembly) -> Figures:
    """Compute a row's figures, assuming that the kernel keeps every vector engine busy."""
    figures = Figures(card, row.name, row.kernel.name, assembly.registers, assembly.spilled_bytes)
    if row.main is None:
        return figures
    try:
        count = count_pass(assembly, row.main)
    except Error as error:
        return replace(figures, error=str(error))

    # A pass declares the bytes that it reads only if memory, and not XMX, should limit the kernel.
    if not row.main.nbytes:
        return _with_share_of_xmx(figures, count)
    limits = LIMITS[card]
    passes_per_second = CARDS[card].hardware.compute_units * limits.hertz / count.cycles
    share = passes_per_second * row.main.nbytes / limits.bytes_per_second
    per_byte = count.instructions / row.main.nbytes
    return replace(figures, instructions=count.instructions, per_byte=per_byte, computed_share=share)


def measure(card: str, rows: Sequence[Row], dump: Path | None = None) -> Iterator[Figures]:
    """Compile the rows' kernels in parallel, and yield their figures in order. A failure goes in `Figures.error`.

    If `dump` is given, each row's assembly is written to that folder.
    """
    chip = LIMITS[card].chip
    ocloc = find_ocloc(chip)

    compile_for_card = cache(partial(compile_kernel, ocloc, chip, CARDS[card]))

    def measure_row(row: Row) -> Figures:
        try:
            assembly = compile_for_card(row.kernel)
            count = row.count_call(compile_for_card) if row.count_call else None
        except Error as error:
            return Figures(card, row.name, row.kernel.name, error=str(error))
        if dump:
            assembly.write(dump, row.name)
        figures = figures_of(card, row, assembly)
        return _with_share_of_xmx(figures, count) if count else figures

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        yield from pool.map(measure_row, rows)


def assumptions(card: str) -> str:
    hardware = CARDS[card].hardware
    limits = LIMITS[card]
    return (
        f"{hardware.name} ({limits.chip}), computed and not measured: {hardware.compute_units} vector engines "
        f"at {limits.hertz / 1e9:g} GHz take {CYCLES_PER_DPAS} cycles for a dpas.8x8 "
        f"and {CYCLES_PER_OTHER} for each other instruction, "
        f"and memory gives {limits.bytes_per_second / 1e9:.0f} GB/s"
    )


def run(card: str, pattern: re.Pattern[str], output: str, dump: Path | None) -> int:
    """Print the rows whose names match `pattern`, as "console", "csv" or "json". Return the exit status."""
    rows = [row for row in all_rows(card) if pattern.search(row.name)]
    if not rows:
        raise Error(f"no row of the budget matches {pattern.pattern!r}; without -p it lists them all")
    if output == "console":
        print(assumptions(card))
    else:
        say(assumptions(card))

    results = []
    for figures in measure(card, rows, dump):
        results.append(asdict(figures))
        if output == "console":
            print(f"  {figures}", flush=True)
    if output == "csv":
        table = csv.DictWriter(sys.stdout, [field.name for field in fields(Figures)], lineterminator="\n")
        table.writeheader()
        table.writerows(results)
    elif output == "json":
        print(json.dumps(results, indent=1))
    return 1 if any(result["error"] for result in results) else 0
