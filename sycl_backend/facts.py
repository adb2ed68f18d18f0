"""What planning needs to know of a device. Plain data, so that any device can be planned for on any machine."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Family = Literal["cpu", "gpu"]
InstructionSet = Literal["plain", "avx2", "avx512", "avx-vnni", "avx512-vnni", "amx"]


@dataclass(frozen=True)
class DeviceFacts:
    name: str
    kind: Literal["cpu", "gpu"]
    family: Family  # the kernels that run; the gpu family also runs on a CPU
    architecture: str  # x86-64, xe-lp, xe-lpg, alchemist, ponte-vecchio, battlemage, xe2, xe3 or unknown
    compute_units: int
    memory_bytes: int
    max_allocation_bytes: int
    driver: str = ""
    runtime_threads: int = 0  # on a CPU, those that oneDNN runs on, however few `compute_units` our kernels take
    pci_address: str = ""
    discrete: bool = False
    xmx: bool = False  # on a CPU, the XMX kernels run with its plain twin
    amx: bool = False  # prompts take the AMX kernels: with its plain twin, unless `isa` is amx
    winograd: bool = False  # adders outnumber multipliers, so integer products take Winograd's trick: see vectors.cl
    block_2d: bool = False  # it has 2D block loads and prefetch; on a CPU, their plain twins run
    isa: InstructionSet = "plain"
    lanes: int = 16  # floats in a vector, or work-items in a sub-group; also the weight rows that are interleaved
    stage_f16: bool = False  # makes a CPU stage oneDNN's operands in FP16 as a GPU does, for tests
    max_flops_per_launch: int = 1 << 62  # of attention, that one launch may take without tripping the driver's watchdog
    fused_head_size: int = 0  # the largest for which oneDNN has a fused attention kernel here
    unfused_head_sizes: tuple[int, ...] = ()
    rejected: frozenset[str] = frozenset()  # the fast variants that failed their trial on this device
    fastest: frozenset[tuple[str, str]] = frozenset()  # each job that was timed here, and the variant that won
    matmul: str | None = None  # "onednn" or "own", if prompts may use no other
    only: str | None = None  # if set, no fast variant but this one runs

    def allows(self, variant: str) -> bool:
        return variant not in self.rejected and self.only in (None, variant)

    def pick(self, job: str, variants: Iterable[str]) -> str | None:
        """The variant that was fastest at `job` here, or else the first that is allowed."""
        allowed = [variant for variant in variants if self.allows(variant)]
        return next((variant for variant in allowed if (job, variant) in self.fastest), allowed[0] if allowed else None)

    @property
    def threads_per_row(self) -> int:
        """The tasks that share a row: see subgroups.cl."""
        return self.lanes if self.family == "gpu" else 1

    @property
    def onednn_type(self) -> str:
        """The type of oneDNN's graph. Most CPU engines do not keep an f16 graph in one partition."""
        return "f16" if self.kind == "gpu" else "f32"

    @property
    def staging_type(self) -> str:
        return "f16" if self.stage_f16 else self.onednn_type

    @property
    def sums_pairs(self) -> bool:
        """It has AVX2's products of bytes, at either width, and not VNNI's."""
        return self.isa in ("avx2", "avx512")

    def describe(self) -> str:
        if self.kind == "cpu":
            own = "amx-emulated" if self.amx and self.isa != "amx" else self.isa
            kernels = own if self.family == "cpu" else f"gpu kernels in sub-groups of {self.lanes}"
            return f"{self.name} ({self.compute_units} threads, {kernels})"
        return f"{self.name} ({self.architecture}, {'XMX' if self.xmx else 'no XMX'})"
