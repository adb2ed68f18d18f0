"""What one layer's KV cache holds, and how many bytes that takes in a page.

A page is [KV head][K of all its tokens, then V of all its tokens]. A token's K or V is a row of GGUF blocks.

The *centred* types (kv4, kv3, kv2) subtract each channel's mean over a page, its centre, before they quantize. Their
rows are followed by an FP16 step for each row, and by the FP16 centres.

A quantized cache may also keep a sequence's first and last positions, its *exact ends*, in a second pool of FP16 pages.
"""

from dataclasses import dataclass
from functools import cache

from dequant import F16, Format
from sycl_backend import Error, constants, read_cl, round_up, scoped

PAGE_SIZES = (16, 32, 64, 128, 256)
MAX_HEAD_SIZE = 1024
CENTRED_PAGE_SIZE = 64  # This many rows share their centres.
CENTRE_PART = 2  # This is the index of the centres in what `token_parts` returns.
_ROTATION_BLOCK = 64
_FP16_BYTES = 2


def token_parts(format: Format, size: int) -> tuple[int, ...]:
    """Return a token's bytes in each part of a page's K or V, for a head of `size` values.

    The first part is its blocks. A centred type has two more: its step, and its share of the page's centres.
    """
    if format.centred:
        return format.row_bytes(size), _FP16_BYTES, _FP16_BYTES * size // CENTRED_PAGE_SIZE
    return (format.row_bytes(size),)


def _check_head_size(side: str, size: int, format: Format) -> None:
    if not 0 < size <= MAX_HEAD_SIZE:
        raise Error(f"a head size must be 1 to {MAX_HEAD_SIZE}, and {side}'s is {size}")
    if format.centred and size < CENTRED_PAGE_SIZE:
        raise Error(
            f"a {format} cache needs a head size of {CENTRED_PAGE_SIZE} or more, and {side}'s is {size}; use q8_0"
        )
    if size % format.block_size:
        raise Error(
            f"a {format} cache needs a head size divisible by {format.block_size}, and {side}'s is {size}; "
            f"use -ctk f16 -ctv f16 (type_k and type_v in Python)"
        )


@dataclass(frozen=True)
class HeadLayout:
    """The sizes and types of one head's K and V, for which kernels are specialized.

    The numbers of heads and pages, and the window, reach kernels as arguments instead.

    Attributes:
        rotate: Rotate a quantized K or V with a Hadamard matrix, as llama.cpp does. Centred types do so regardless.
        latent: This is latent attention (MLA). V is the start of K, and takes no room. RoPE applies to the rest of K.
    """

    head_dim: int
    head_dim_v: int
    type_k: Format
    type_v: Format
    rotate: bool = False
    latent: bool = False

    def __post_init__(self) -> None:
        if self.latent:
            object.__setattr__(self, "type_v", self.type_k)
            if self.type_k.centred and (self.head_dim % _ROTATION_BLOCK or self.head_dim_v % _ROTATION_BLOCK):
                raise Error(
                    f"a {self.type_k} cache needs a latent in whole blocks of {_ROTATION_BLOCK}, and this one's K and "
                    f"V have {self.head_dim} and {self.head_dim_v} values; use q8_0"
                )
        _check_head_size("K", self.head_dim, self.type_k)
        _check_head_size("V", self.head_dim_v, self.type_v)

    def __str__(self) -> str:
        kind = "latents" if self.latent else "heads"
        return f"{self.type_k}/{self.type_v} {kind} of {self.head_dim}/{self.head_dim_v}"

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

    @property
    def padded_k(self) -> int:
        """The values in a row of K. Kernels read 16 at a time, so a floating-point row ends in zeros up to that."""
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
        """The `token_parts` of K and of V."""
        k_parts = token_parts(self.type_k, self.padded_k)
        v_parts = () if self.latent else token_parts(self.type_v, self.padded_v)
        return k_parts, v_parts

    @property
    def stored_v(self) -> int:
        """The number of V's values that take room of their own."""
        return 0 if self.latent else self.padded_v

    @property
    def v_row_bytes(self) -> int:
        """The distance from one token's V to the next one's."""
        return self.type_v.row_bytes(self.padded_k if self.latent else self.padded_v)

    @property
    def token_bytes(self) -> int:
        """The bytes of K and V for one token and head."""
        k_parts, v_parts = self.parts
        return sum(k_parts) + sum(v_parts)

    @property
    def fp16_layout(self) -> "HeadLayout":
        """The layout of the FP16 pages. A side that is not quantized keeps its type there.

        Their rows are stored with this layout's rotation, so that both kinds of page share Q and the final merge.
        """
        type_k = F16 if self.type_k.quantized else self.type_k
        type_v = F16 if self.type_v.quantized else self.type_v
        return HeadLayout(self.head_dim, self.head_dim_v, type_k, type_v, latent=self.latent)

    @property
    def rotation_k(self) -> int:
        """The order of the Hadamard matrix that rotates K and Q, or 0 for no rotation."""
        if self.latent:
            return self.rotation_v
        is_rotated = self.rotate and self.type_k.quantized and self.head_dim % _ROTATION_BLOCK == 0
        if is_rotated or self.type_k.centred:
            # As in llama.cpp, this is the largest power of two that divides the head size.
            return self.head_dim & -self.head_dim
        return 0

    @property
    def rotation_v(self) -> int:
        """The order of the Hadamard matrix that rotates V, or 0 for no rotation."""
        is_rotated = self.type_v.centred or (self.rotate and self.type_v.quantized)
        if not is_rotated or self.head_dim_v % _ROTATION_BLOCK:
            return 0
        if self.latent and self.head_dim % _ROTATION_BLOCK:
            return 0
        return _ROTATION_BLOCK

    @cache  # noqa: B019 - a process meets few layouts
    def code(self) -> str:
        """Return the device code that finds, reads and writes rows of this layout: pool.cl, and both formats' code."""
        k_parts, v_parts = self.parts
        sizes = constants(
            HEAD_K=self.head_dim,
            HEAD_V=self.head_dim_v,
            PADDED_K=self.padded_k,
            PADDED_V=self.padded_v,
            K_ROW_BYTES=self.type_k.row_bytes(self.padded_k),
            V_ROW_BYTES=self.v_row_bytes,
            LATENT=self.latent,
            K_TOKEN_BYTES=sum(k_parts),
            V_TOKEN_BYTES=sum(v_parts),
            CENTRED_PAGE_SIZE=CENTRED_PAGE_SIZE,
        )
        return sizes + self.type_k.row_code("k_") + self.type_v.row_code("v_") + read_cl(__file__, "pool")

    @cache  # noqa: B019
    def fp16_code(self) -> str:
        """Return `code` for the FP16 pages, with fp16_ before each of its names."""
        return scoped("fp16_", self.fp16_layout.code())

    @cache  # noqa: B019
    def key_tile_code(self, block_2d: bool) -> str:
        """Return the device code with which a GPU's sub-group reads 16 keys, one for each lane. It follows `code`."""
        shared = constants(BLOCK_2D=block_2d) + read_cl(__file__, "key_tiles")
        k_code = _sub_block_code(self.type_k, self.padded_k, self.type_k.row_bytes(self.padded_k))
        v_code = _sub_block_code(self.type_v, self.padded_v, self.v_row_bytes)
        return shared + scoped("k_tile_", k_code) + scoped("v_tile_", v_code)


def _sub_block_code(format: Format, row_values: int, row_bytes: int) -> str:
    sizes = constants(ROW_VALUES=row_values, ROW_BYTES=row_bytes)
    return sizes + format.interleaved_code(in_registers=True) + read_cl(__file__, "sub_blocks")


@dataclass(frozen=True)
class CacheShape:
    """Everything about one layer's cache but its capacity.

    Attributes:
        window: The size of the sliding window, or None.
        page_size: The tokens in a page. A centred type overrides it with CENTRED_PAGE_SIZE.
        exact: The least number of last positions that a query sees in FP16. It becomes 0 if nothing is quantized.
    """

    n_kv_heads: int
    layout: HeadLayout
    window: int | None = None
    page_size: int = 64
    exact: int = 0

    def __post_init__(self) -> None:
        if self.page_size not in PAGE_SIZES:
            raise Error(f"page_size must be one of {', '.join(map(str, PAGE_SIZES))}, not {self.page_size}")
        if self.layout.centred:
            object.__setattr__(self, "page_size", CENTRED_PAGE_SIZE)
        if not self.layout.quantized:
            object.__setattr__(self, "exact", 0)

    @property
    def has_fp16_pages(self) -> bool:
        """A centred type needs FP16 pages even with no exact ends, since it quantizes a page only once it is full."""
        return self.exact > 0 or self.layout.centred

    @property
    def fp16_shape(self) -> "CacheShape":
        return CacheShape(self.n_kv_heads, self.layout.fp16_layout, self.window, self.page_size)

    @property
    def page_bytes(self) -> int:
        return self.n_kv_heads * self.page_size * self.layout.token_bytes
