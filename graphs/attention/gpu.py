"""What the GPU kernels of the `tiled` and `split` paths share, and the plain kernel that both fall back on."""

from functools import cache
from typing import NamedTuple

from dequant import F16
from graphs.attention.call import call_code
from graphs.attention.launch import KernelChoice
from graphs.attention.spec import AttentionSpec
from graphs.attention.watchdog import PLAIN_SLOWDOWN, TaskCost, cut_into_launches
from graphs.cache import HeadLayout
from sycl_backend import DeviceFacts, Kernel, constants, read_cl, xmx_code

KEY_TILE = 16
"""A sub-group reads the cache this many keys at a time."""
SUB_BLOCK = 32
"""A lane reads its key's K or V this many channels at a time."""


class ScoreFeatures(NamedTuple):
    """The optional steps that a GPU kernel is compiled with. All layers of a model agree on them."""

    softcap: bool
    biases: bool
    """There is a bias tensor, or ALiBi."""

    @classmethod
    def of(cls, spec: AttentionSpec) -> "ScoreFeatures":
        return cls(softcap=spec.softcap != 0, biases=spec.bias or spec.alibi)

    def __str__(self) -> str:
        """Return the end of a kernel variant's name."""
        suffix = ""
        if self.softcap:
            suffix += " with softcap"
        if self.biases:
            suffix += " with biases"
        return suffix


def common_code(layout: HeadLayout, features: ScoreFeatures) -> str:
    """Return the source that each fast GPU kernel starts with."""
    return constants(HAS_SOFTCAP=features.softcap, HAS_BIAS=features.biases) + call_code(layout)


def matrix_code(layout: HeadLayout, xmx: bool, block_2d: bool) -> str:
    """Return the further source for a kernel that multiplies on the XMX matrix units, or emulates them if not `xmx`."""
    types = constants(K_IS_HALF=layout.type_k == F16, V_IS_HALF=layout.type_v == F16)
    return types + layout.key_tile_code(block_2d) + xmx_code(xmx) + read_cl(__file__, "xmx_gpu")


def is_quantized_or_f16(layout: HeadLayout) -> bool:
    """Say whether neither K nor V is f32 or bf16."""
    return all(format.quantized or format == F16 for format in (layout.type_k, layout.type_v))


def spills_easily(layout: HeadLayout, facts: DeviceFacts) -> bool:
    """Say whether a kernel needs more spare registers than usual.

    Debian 12's compiler for Ponte Vecchio otherwise spills with the centred cache types (kv4, kv3 and kv2), which add
    a page's mean back to each row.
    """
    return layout.centred and facts.hardware.architecture == "ponte-vecchio"


def describe_xmx(facts: DeviceFacts) -> str:
    """Say where the matrix products run. The GPU kernels also run on a CPU, which emulates XMX."""
    return "on XMX" if facts.hardware.kind == "gpu" else "on XMX's emulation"


@cache
def _plain_kernel(layout: HeadLayout) -> Kernel:
    return Kernel("attention_plain", constants(SPARSE=False), call_code(layout), read_cl(__file__, "plain"))


def choose_plain_kernel(spec: AttentionSpec, facts: DeviceFacts, n_splits: int) -> KernelChoice:
    """Choose plain.cl, which has one task for each query and head. It runs when no fast kernel is allowed."""
    kernel = _plain_kernel(spec.cache.layout)
    choice = KernelChoice(kernel, spec.n_rows * spec.n_heads, "f32 operands in the plain kernel")
    return cut_into_launches(choice, spec, facts, n_splits, TaskCost(rows=1, slowdown=PLAIN_SLOWDOWN, min_keys=1))
