"""The forms in which oneDNN takes a format's weights and their inputs, and which of them a device is offered."""

from typing import NamedTuple

from dequant import F32, Format
from sycl_backend import DeviceFacts
from sycl_backend.onednn import TYPE_BITS

COMPRESSED, BYTES, HALVES = "oneDNN compressed", "oneDNN 8-bit", "oneDNN FP16"

# The code that stands for 0, where a format's bias is a whole multiple of its scale. Others have minimums.
_ZERO_CODES = {"q4_0": 8, "q5_0": 16, "q3_k": 4, "q6_k": 32, "tq1_0": 1, "tq2_0": 1, "mxfp4": 12, "nvfp4": 12}
# Their scales are stored as halves. Those of the others are products or powers of two that only f32 holds.
_HALF_SCALES = ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "tq1_0", "tq2_0")
# Where dry runs show optimized kernels. Xe-LP has none with scales or factors, and Xe-LPG none for bytes by nibbles.
_BYTE_ARCHITECTURES = ("alchemist", "battlemage", "xe2", "xe3")
_ARCHITECTURES = (*_BYTE_ARCHITECTURES, "xe-lpg")


class InputForm(NamedTuple):
    type: str  # f16, or s8 with a scale for each 32
    sum_run: int  # the values in each sum that meets a minimum, or 0


class Form(NamedTuple):
    inputs: InputForm
    weight_type: str
    group: int = 0  # of weights that share a scale
    scale_type: str = ""
    zero_code: int = 0  # taken from each code

    def row_bytes(self, columns: int) -> dict[str, int]:
        """Of each array that holds a row of weights."""
        sizes = {"weights": columns * TYPE_BITS[self.weight_type] // 8}
        if self.group:
            sizes["weight_scales"] = columns // self.group * TYPE_BITS[self.scale_type] // 8
        if self.inputs.sum_run:
            sizes["minimums"] = columns // self.group * 4
        return sizes


def as_on_a_gpu(facts: DeviceFacts) -> bool:
    """A CPU engine has only its reference for FP16 scales, factors and 8-bit inputs, so only tests give it those."""
    return facts.hardware.kind == "gpu" or facts.overrides.stage_f16


def candidates(facts: DeviceFacts, format: Format, routed: bool) -> list[str]:
    if format == F32 or (facts.hardware.kind == "gpu" and facts.hardware.architecture not in _ARCHITECTURES):
        return []
    if not format.quantized:
        return [HALVES]
    takes_bytes = facts.hardware.architecture in _BYTE_ARCHITECTURES or (
        facts.hardware.kind == "cpu" and facts.overrides.stage_f16
    )
    # An 8-bit dpas takes 32 columns at once, and cannot scale 16 of them apart.
    return [COMPRESSED, BYTES, HALVES] if takes_bytes and format.values_per_scale == 32 else [COMPRESSED, HALVES]


def form_of(facts: DeviceFacts, format: Format, candidate: str) -> Form:
    if candidate == HALVES:
        return Form(InputForm("f16", 0), "f16")
    has_minimums = not format.signed and format.name not in _ZERO_CODES
    # Codes that are centred leave small minimums, so that the two products do not cancel each other.
    zero_code = 1 << (format.code_bits - 1) if has_minimums else _ZERO_CODES.get(format.name, 0)
    inputs = InputForm("s8" if candidate == BYTES else "f16", format.values_per_scale * has_minimums)
    scale_type = "f16" if format.name in _HALF_SCALES and as_on_a_gpu(facts) else "f32"
    return Form(inputs, "s4" if format.code_bits <= 4 else "s8", format.values_per_scale, scale_type, zero_code)
