"""The gpu family's attention kernels: their shapes, and which of them a device may use."""

from functools import cache
from typing import NamedTuple

from dequant import F16
from graphs.attention.call import call_code
from graphs.attention.direct import Variant
from graphs.attention.spec import AttentionSpec
from graphs.attention.watchdog import PLAIN_COST, Load, in_rounds
from graphs.cache import HeadLayout
from sycl_backend import DeviceFacts, Kernel, constants, read_cl, xmx_code

STRIP, RUN = 16, 32  # keys and values: see cache/key_tiles.cl


class Features(NamedTuple):
    """The rules that a kernel has code for. The layers of one model agree on them."""

    softcap: bool
    offsets: bool

    @classmethod
    def of(cls, spec: AttentionSpec) -> "Features":
        return cls(spec.softcap != 0, spec.bias or spec.alibi)

    def __str__(self) -> str:
        return " with softcap" * self.softcap + " with biases" * self.offsets


def rules_code(layout: HeadLayout, features: Features) -> str:
    return constants(SOFTCAP_USED=features.softcap, OFFSETS_USED=features.offsets) + call_code(layout)


def matrix_code(layout: HeadLayout, xmx: bool, block_2d: bool) -> str:
    halves = constants(K_IS_HALF=layout.type_k == F16, V_IS_HALF=layout.type_v == F16)
    return halves + layout.key_tile_code(block_2d) + xmx_code(xmx) + read_cl(__file__, "xmx_gpu")


def holds_blocks_or_halves(layout: HeadLayout) -> bool:
    return all(format.quantized or format == F16 for format in (layout.type_k, layout.type_v))


def is_cramped(layout: HeadLayout, facts: DeviceFacts) -> bool:
    """Where Debian 12's compiler spills, unless a kernel has more registers to spare than elsewhere."""
    return layout.centred and facts.hardware.architecture == "ponte-vecchio"


def on_xmx(facts: DeviceFacts) -> str:
    return "on XMX" if facts.hardware.kind == "gpu" else "on XMX's plain twin"


@cache
def _plain_kernel(layout: HeadLayout) -> Kernel:
    return Kernel("attention_plain", call_code(layout), read_cl(__file__, "plain"))


def plain_variant(spec: AttentionSpec, facts: DeviceFacts, n_splits: int) -> Variant:
    variant = Variant(_plain_kernel(spec.cache.layout), spec.n_rows * spec.n_heads, "f32 operands in the plain kernel")
    return in_rounds(variant, spec, facts, n_splits, Load(1, PLAIN_COST, 1))
