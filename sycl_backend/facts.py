"""What planning needs to know of a device. Plain data, so that any device can be planned for on any machine."""

from dataclasses import dataclass
from typing import Literal

Family = Literal["cpu", "gpu"]
InstructionSet = Literal["plain", "avx2", "avx512-vnni"]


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
    discrete: bool = False
    xmx: bool = False
    isa: InstructionSet = "plain"
    lanes: int = 16  # floats in a vector of the cpu family, and weight rows that are interleaved
    stage_f16: bool = False  # makes a CPU stage oneDNN's operands in FP16 as a GPU does, for tests

    @property
    def onednn_type(self) -> str:
        """The type of oneDNN's graph. Most CPU engines do not keep an f16 graph in one partition."""
        return "f16" if self.kind == "gpu" else "f32"

    @property
    def staging_type(self) -> str:
        return "f16" if self.stage_f16 else self.onednn_type

    def describe(self) -> str:
        if self.kind == "cpu":
            return f"{self.name} ({self.compute_units} threads, {self.isa if self.family == 'cpu' else 'gpu kernels'})"
        return f"{self.name} ({self.architecture}, {'XMX' if self.xmx else 'no XMX'})"
