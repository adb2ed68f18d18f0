"""What one layer's cache holds, and how it lies in a page."""

from dataclasses import dataclass
from functools import cache

from dequant import Format
from sycl_backend import Error, constants, read_cl, round_up, scoped

PAGE_SIZES = (16, 32, 64, 128, 256)
MAX_HEAD_SIZE = 1024
_ROTATION_BLOCK = 64


@dataclass(frozen=True)
class HeadLayout:
    """All that kernels are specialized for. Heads, pages and windows reach them as arguments."""

    head_dim: int
    head_dim_v: int
    type_k: Format
    type_v: Format
    rotate: bool = False

    def __post_init__(self) -> None:
        for side, size, format in (("k", self.head_dim, self.type_k), ("v", self.head_dim_v, self.type_v)):
            if not 0 < size <= MAX_HEAD_SIZE:
                raise Error(f"a head size must be 1 to {MAX_HEAD_SIZE}, and {side.upper()}'s is {size}")
            if size % format.block:
                raise Error(
                    f"a {format} cache needs a head size divisible by {format.block}, and {side.upper()}'s is {size}; "
                    f"use -ctk f16 -ctv f16 (type_k and type_v in Python)"
                )

    def __str__(self) -> str:
        return f"{self.type_k}/{self.type_v} heads of {self.head_dim}/{self.head_dim_v}"

    @property
    def padded_k(self) -> int:
        """Kernels read 16 values at a time, so a floating-point row ends in zeros up to that."""
        return round_up(self.head_dim, 16)

    @property
    def padded_v(self) -> int:
        return round_up(self.head_dim_v, 16)

    @property
    def token_bytes(self) -> int:
        """K and V of one token and head."""
        return self.type_k.row_bytes(self.padded_k) + self.type_v.row_bytes(self.padded_v)

    @property
    def rotation_k(self) -> int:
        """The order of the Hadamard matrix that turns K and Q, or 0. As in llama.cpp, the largest that divides."""
        rotated = self.rotate and self.type_k.quantized and self.head_dim % _ROTATION_BLOCK == 0
        return self.head_dim & -self.head_dim if rotated else 0

    @property
    def rotation_v(self) -> int:
        rotated = self.rotate and self.type_v.quantized and self.head_dim_v % _ROTATION_BLOCK == 0
        return _ROTATION_BLOCK if rotated else 0

    @cache  # noqa: B019 - a process meets few layouts
    def code(self) -> str:
        """Device code that finds, reads and writes this layout's rows: see pool.cl."""
        sizes = constants(
            HEAD_K=self.head_dim,
            HEAD_V=self.head_dim_v,
            PADDED_K=self.padded_k,
            PADDED_V=self.padded_v,
            K_ROW_BYTES=self.type_k.row_bytes(self.padded_k),
            V_ROW_BYTES=self.type_v.row_bytes(self.padded_v),
        )
        return sizes + self.type_k.row_code("k_") + self.type_v.row_code("v_") + read_cl(__file__, "pool")

    @cache  # noqa: B019
    def strip_code(self, block_2d: bool) -> str:
        """Device code, to follow `code`, with which a sub-group reads a key to a lane: see strips.cl."""
        text = constants(BLOCK_2D=block_2d) + read_cl(__file__, "strips")
        for side, format, size in (("k", self.type_k, self.padded_k), ("v", self.type_v, self.padded_v)):
            sizes = constants(ROW_VALUES=size, ROW_BYTES=format.row_bytes(size))
            text += scoped(f"{side}_strip_", sizes + format.lane_code(gathered=True) + read_cl(__file__, "runs"))
        return text


@dataclass(frozen=True)
class CacheShape:
    n_kv_heads: int
    layout: HeadLayout
    window: int | None = None
    page_size: int = 64

    def __post_init__(self) -> None:
        if self.page_size not in PAGE_SIZES:
            raise Error(f"page_size must be one of {', '.join(map(str, PAGE_SIZES))}, not {self.page_size}")

    @property
    def page_bytes(self) -> int:
        return self.n_kv_heads * self.page_size * self.layout.token_bytes
