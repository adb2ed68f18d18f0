"""Measuring the rows for a card, and printing them."""

import csv
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, fields, replace

from bench.budget import attention, matmul
from bench.budget.assembly import Assembly
from bench.budget.cards import HIDDEN_BY_DPAS, LIMITS
from bench.budget.compiler import compile_kernel, find_ocloc
from bench.budget.rows import Row, count_pass
from sycl_backend import Error
from sycl_backend.generations import CARDS
from syclama.cli.console import say


@dataclass(frozen=True)
class Figures:
    card: str
    name: str
    kernel: str
    registers: int | None = None
    spilled_bytes: int | None = None  # for each thread, with its arrays in private memory
    instructions: float | None = None  # of a pass
    per_dpas: float | None = None
    per_byte: float | None = None
    computed_share: float | None = None  # of XMX's peak or of the bandwidth; above 1, instructions are not the limit
    error: str = ""

    def __str__(self) -> str:
        parts = [f"{self.registers} registers, {self.spilled_bytes} bytes spilled"] * (self.registers is not None)
        if self.per_dpas:
            parts.append(f"{self.instructions:g} instructions a pass, {self.per_dpas:.1f} a dpas.8x8")
            parts.append(f"computed: could feed {self.computed_share:.0%} of XMX's peak")
        elif self.per_byte:
            parts.append(f"{self.instructions:g} instructions a pass, {self.per_byte:.3f} a byte")
            parts.append(f"computed: could keep up with {self.computed_share:.0%} of the memory's bandwidth")
        return f"{self.name}: {'; '.join(parts + [f'FAIL ({self.error})'] * bool(self.error))}"


def all_rows(card: str) -> list[Row]:
    return [*matmul.rows(CARDS[card]), *attention.rows(CARDS[card])]


def figures_of(card: str, row: Row, assembly: Assembly) -> Figures:
    figures = Figures(card, row.name, row.kernel.name, assembly.registers, assembly.spilled_bytes)
    if row.main is None:
        return figures
    try:
        instructions, dpas = count_pass(assembly, row.main)
    except Error as error:
        return replace(figures, error=str(error))
    figures, limits = replace(figures, instructions=instructions), LIMITS[card]
    if not row.main.nbytes:
        return replace(figures, per_dpas=instructions / dpas, computed_share=HIDDEN_BY_DPAS * dpas / instructions)
    passes_a_second = CARDS[card].hardware.compute_units * limits.hertz / max(instructions, HIDDEN_BY_DPAS * dpas)
    share = passes_a_second * row.main.nbytes / limits.bytes_a_second
    return replace(figures, per_byte=instructions / row.main.nbytes, computed_share=share)


def measure(card: str, rows: Sequence[Row]) -> Iterator[Figures]:
    chip = LIMITS[card].chip
    ocloc = find_ocloc(chip)

    def one(row: Row) -> Figures:
        try:
            return figures_of(card, row, compile_kernel(ocloc, chip, CARDS[card], row.kernel))
        except Error as error:
            return Figures(card, row.name, row.kernel.name, error=str(error))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        yield from pool.map(one, rows)


def run(card: str, pattern: re.Pattern[str], output: str) -> int:
    if not (rows := [row for row in all_rows(card) if pattern.search(row.name)]):
        raise Error(f"no row of the budget matches {pattern.pattern!r}; without -p it lists them all")
    limits, results = LIMITS[card], []
    (print if output == "console" else say)(
        f"{CARDS[card].hardware.name} ({limits.chip}), computed and not measured: {CARDS[card].hardware.compute_units} vector engines "
        f"issue an instruction a cycle at {limits.hertz / 1e9:g} GHz, a dpas.8x8 hides {HIDDEN_BY_DPAS}, "
        f"and memory gives {limits.bytes_a_second / 1e9:g} GB/s"
    )
    for figures in measure(card, rows):
        results.append(asdict(figures))
        if output == "console":
            print(f"  {figures}", flush=True)
    if output == "csv":
        table = csv.DictWriter(sys.stdout, [field.name for field in fields(Figures)], lineterminator="\n")
        table.writeheader()
        table.writerows(results)
    elif output == "json":
        print(json.dumps(results, indent=1))
    return int(any(result["error"] for result in results))
