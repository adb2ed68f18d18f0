"""The description of a block format, and its device code."""

from dataclasses import dataclass
from functools import cache

from dequant.grids import grid_code
from sycl_backend import constants, read_cl, scoped


@dataclass(frozen=True)
class Format:
    """How GGUF stores `block` values in `block_bytes`. Its reader and writer are in formats/<name>.cl.

    A block is read as 32-bit words. If its size is not a multiple of four, the rest is its *head*, at byte `extra_at`.
    A quantized value is `code * scale + bias`; codes have `code_bits`, and `values_per_scale` of them share scale and bias.
    """

    name: str
    block_size: int
    block_bytes: int
    extra_at: int = 0
    code_bits: int = 0  # 0 for floating point
    signed: bool = False  # codes are signed bytes that would fit in `code_bits`, and there is no bias
    values_per_scale: int = 32
    zero_point: float = 0  # the code that stands for zero, where the bias follows from the scale
    centred: bool = False  # a cache type of our own: see centred.cl
    grid: bool = False  # codes are points of a grid: see grids.cl
    writable: bool = True  # the device can quantize to it, so that a cache can hold it

    def __str__(self) -> str:
        return self.name

    @property
    def quantized(self) -> bool:
        return self.code_bits > 0

    @property
    def bits(self) -> float:
        """Of a value, without a centred type's steps and centres."""
        return 8 * self.block_bytes / self.block_size

    @property
    def extra_bytes(self) -> int:
        return self.block_bytes % 4

    def row_bytes(self, values: int) -> int:
        return values // self.block_size * self.block_bytes

    def _code(self, access: str, **more: int) -> str:
        described = constants(
            more,
            BLOCK_SIZE=self.block_size,
            BLOCK_BYTES=self.block_bytes,
            EXTRA_AT=self.extra_at,
            EXTRA_BYTES=self.extra_bytes,
            CODE_BITS=self.code_bits,
            SIGNED_CODES=self.signed,
            VALUES_PER_SCALE=self.values_per_scale,
            TWICE_ZERO_POINT=int(2 * self.zero_point),
            CENTRED=self.centred,
        )
        shared = read_cl(__file__, access) + read_cl(__file__, "codes") + (grid_code(self.name) if self.grid else "")
        own = read_cl(__file__, "centred" if self.centred else f"formats/{self.name}")
        return described + shared + own + read_cl(__file__, f"{access}_values")

    @cache  # noqa: B019 - formats live as long as the process
    def row_code(self, prefix: str = "") -> str:
        """Device code for rows of blocks as GGUF lays them out: see rows.cl. Its names start with `prefix`."""
        return scoped(prefix, self._code("rows", IN_ROWS=1))

    def interleaved_code(self, vectors: bool = False, in_registers: bool = False) -> str:
        """Device code for interleaved weights, read a vector of rows or one row at a time: see lanes.cl."""
        return self._code("lanes", IN_ROWS=0, VECTORS=vectors, IN_REGISTERS=in_registers)

    def pair_code(self) -> str:
        """`interleaved_code` for gathered blocks, with the way to open them for XMX: see pairs.cl."""
        return self.interleaved_code(in_registers=True) + read_cl(__file__, "pairs")

    def gathered_code(self, prefix: str) -> str:
        """Device code that reads a quantized cache type's blocks across the lanes, one row to a lane."""
        return scoped(prefix, self.interleaved_code(vectors=True, in_registers=True)) if self.quantized else ""
