"""What one layer's cache holds, and how it lies in a page."""

from dataclasses import dataclass
from functools import cache

from dequant import F16, Format
from sycl_backend import Error, constants, read_cl, round_up, scoped

PAGE_SIZES = (16, 32, 64, 128, 256)
MAX_HEAD_SIZE = 1024
CENTRED_PAGE_SIZE = 64  # rows that share a centre in a centred type, and so the size of its pages
_ROTATION_BLOCK = 64


def token_parts(format: Format, size: int) -> tuple[int, ...]:
    """A token's bytes in each part of a page's K or V: its blocks, and then its step and its share of the centre."""
    return (format.row_bytes(size), 2, 2 * size // CENTRED_PAGE_SIZE) if format.centred else (format.row_bytes(size),)


@dataclass(frozen=True)
class HeadLayout:
    """All that kernels are specialized for. Heads, pages and windows reach them as arguments."""

    head_dim: int
    head_dim_v: int
    type_k: Format
    type_v: Format
    rotate: bool = False
    latent: bool = False  # V is the start of K, and takes no room. RoPE turns the rest of K

    def __post_init__(self) -> None:
        if self.latent:
            object.__setattr__(self, "type_v", self.type_k)
            if self.type_k.centred and (self.head_dim | self.head_dim_v) % _ROTATION_BLOCK:
                raise Error(f"a {self.type_k} cache needs a latent in whole blocks of {_ROTATION_BLOCK}; use q8_0")
        for side, size, format in (("k", self.head_dim, self.type_k), ("v", self.head_dim_v, self.type_v)):
            if not 0 < size <= MAX_HEAD_SIZE:
                raise Error(f"a head size must be 1 to {MAX_HEAD_SIZE}, and {side.upper()}'s is {size}")
            if format.centred and size < CENTRED_PAGE_SIZE:
                raise Error(
                    f"a {format} cache needs a head size of {CENTRED_PAGE_SIZE} or more, and {side.upper()}'s is {size}; use q8_0"
                )
            if size % format.block_size:
                raise Error(
                    f"a {format} cache needs a head size divisible by {format.block_size}, and {side.upper()}'s is {size}; "
                    f"use -ctk f16 -ctv f16 (type_k and type_v in Python)"
                )

    @property
    def tuning_parameters(self) -> dict[str, int | str]:
        """The part of an attention kernel's `TuningKey` that describes the heads."""
        return {
            "type_k": self.type_k.name,
            "type_v": self.type_v.name,
            "head_dim": self.head_dim,
            "head_dim_v": self.head_dim_v,
            "latent": self.latent,
        }

    def __str__(self) -> str:
        return (
            f"{self.type_k}/{self.type_v} {'latents' if self.latent else 'heads'} of {self.head_dim}/{self.head_dim_v}"
        )

    @property
    def padded_k(self) -> int:
        """Kernels read 16 values at a time, so a floating-point row ends in zeros up to that."""
        return round_up(self.head_dim, 16)

    @property
    def padded_v(self) -> int:
        return round_up(self.head_dim_v, 16)

    @property
    def quantized(self) -> bool:
        return self.type_k.quantized or self.type_v.quantized

    @property
    def centred(self) -> bool:
        return self.type_k.centred or self.type_v.centred

    @property
    def parts(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return token_parts(self.type_k, self.padded_k), () if self.latent else token_parts(self.type_v, self.padded_v)

    @property
    def stored_v(self) -> int:
        return 0 if self.latent else self.padded_v

    @property
    def v_row_bytes(self) -> int:
        """From one token's V to the next one's."""
        return self.type_v.row_bytes(self.padded_k if self.latent else self.padded_v)

    @property
    def fp16_layout(self) -> "HeadLayout":
        """That of the exact ends. Their rows are rotated as ours are, so that both share Q and the merge."""
        type_k, type_v = (F16 if format.quantized else format for format in (self.type_k, self.type_v))
        return HeadLayout(self.head_dim, self.head_dim_v, type_k, type_v, latent=self.latent)

    @property
    def token_bytes(self) -> int:
        """K and V of one token and head."""
        return sum(map(sum, self.parts))

    @property
    def rotation_k(self) -> int:
        """The order of the Hadamard matrix that turns K and Q, or 0. As in llama.cpp, the largest that divides."""
        if self.latent:
            return self.rotation_v
        rotated = self.rotate and self.type_k.quantized and self.head_dim % _ROTATION_BLOCK == 0
        return self.head_dim & -self.head_dim if rotated or self.type_k.centred else 0

    @property
    def rotation_v(self) -> int:
        rotated = self.type_v.centred or (self.rotate and self.type_v.quantized)
        sizes = self.head_dim_v | self.head_dim * self.latent
        return _ROTATION_BLOCK if rotated and sizes % _ROTATION_BLOCK == 0 else 0

    @cache  # noqa: B019 - a process meets few layouts
    def code(self) -> str:
        """Device code that finds, reads and writes this layout's rows: see pool.cl."""
        sizes = constants(
            HEAD_K=self.head_dim,
            HEAD_V=self.head_dim_v,
            PADDED_K=self.padded_k,
            PADDED_V=self.padded_v,
            K_ROW_BYTES=self.type_k.row_bytes(self.padded_k),
            V_ROW_BYTES=self.v_row_bytes,
            LATENT=self.latent,
            K_TOKEN_BYTES=sum(self.parts[0]),
            V_TOKEN_BYTES=sum(self.parts[1]),
            CENTRED_PAGE_SIZE=CENTRED_PAGE_SIZE,
        )
        return sizes + self.type_k.row_code("k_") + self.type_v.row_code("v_") + read_cl(__file__, "pool")

    @cache  # noqa: B019
    def twin_code(self) -> str:
        return scoped("twin_", self.fp16_layout.code())

    @cache  # noqa: B019
    def key_tile_code(self, block_2d: bool) -> str:
        """Device code, to follow `code`, with which a sub-group reads a key to a lane: see key_tiles.cl."""
        text = constants(BLOCK_2D=block_2d) + read_cl(__file__, "key_tiles")
        for side, format, size in (("k", self.type_k, self.padded_k), ("v", self.type_v, self.padded_v)):
            sizes = constants(ROW_VALUES=size, ROW_BYTES=self.v_row_bytes if side == "v" else format.row_bytes(size))
            text += scoped(
                f"{side}_tile_", sizes + format.interleaved_code(in_registers=True) + read_cl(__file__, "sub_blocks")
            )
        return text


@dataclass(frozen=True)
class CacheShape:
    n_kv_heads: int
    layout: HeadLayout
    window: int | None = None
    page_size: int = 64
    exact: int = 0  # the last positions that a query sees unquantized, at the least

    def __post_init__(self) -> None:
        if self.page_size not in PAGE_SIZES:
            raise Error(f"page_size must be one of {', '.join(map(str, PAGE_SIZES))}, not {self.page_size}")
        if self.layout.centred:
            object.__setattr__(self, "page_size", CENTRED_PAGE_SIZE)
        if not self.layout.quantized:
            object.__setattr__(self, "exact", 0)

    @property
    def has_fp16_pages(self) -> bool:
        return self.exact > 0 or self.layout.centred

    @property
    def fp16_shape(self) -> "CacheShape":
        return CacheShape(self.n_kv_heads, self.layout.fp16_layout, self.window, self.page_size)

    @property
    def page_bytes(self) -> int:
        return self.n_kv_heads * self.page_size * self.layout.token_bytes
