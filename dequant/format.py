"""The description of a format of weights or of the KV cache, and the device code that reads and writes it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

import numpy as np

from dequant.grids import grid_code
from sycl_backend import constants, read_cl, scoped


@dataclass(frozen=True)
class RandomBlocks:
    """How to turn random bytes into plausible blocks, for the tuner, the benchmarks and the tests.

    Any bytes are valid codes, so only the scales need setting. They should give values with a mean near 0 and a
    standard deviation near 1.
    """

    fp16_fields: Mapping[int, float] = field(default_factory=dict)
    """The byte offset of each FP16 number in a block, with a typical value for it."""
    set_scales: Callable[[np.ndarray, np.ndarray], None] | None = None
    """A format whose scales are not plain FP16 numbers has this instead. It changes uint8 [blocks, block_bytes] in
    place, so that each block's values are about as large as its entry in float32 [blocks, 1]."""
    saturable_bytes: slice = field(default_factory=lambda: slice(4, None))
    """The overflow tests set these bytes of each block to 0xFF, so they must not include an FP16 number."""


@dataclass(frozen=True)
class Format:
    """How `block_size` values are stored in `block_bytes`. The device code for it is in formats/<name>.cl.

    A quantized value is `code * scale + bias`, where the code is a small integer (a "quant" in ggml's words). The
    kernels read a block in sub-blocks of 32 values.
    """

    name: str
    """ggml's name of the type, in lower case."""
    block_size: int
    block_bytes: int
    extra_at: int = 0
    """Kernels read a block as 32-bit words. The extra bytes that fill no word lie at this offset: first or last."""
    code_bits: int = 0
    """Every code fits in this many bits once it is unpacked. It is 0 for floating point."""
    signed: bool = False
    """The codes are signed, and there is no bias."""
    values_per_scale: int = 32
    """This many neighbouring values share a scale and a bias: 32 or 16."""
    zero_point: float = 0
    """If the bias is always `-zero_point * scale`, this is the code that stands for zero. Otherwise it is 0.
    For weights it must be a whole number."""
    fp16_scale: bool = False
    """FP16 holds every scale exactly, because it is stored as one and not as a product."""
    table: Literal["iq4", "fp4"] | None = None
    """Each value is stored as a nibble that picks its code from this table. See codes.cl."""
    grid: bool = False
    """The block holds indices into a codebook, as the i-quants do. See grids.cl."""
    centred: bool = False
    """It is kv4, kv3 or kv2: a KV cache format that stores a row's difference from a mean of rows. See centred.cl."""
    writable: bool = False
    """Its device code has a `quantize` function too, so the KV cache can have this format."""
    random_blocks: RandomBlocks = field(default=RandomBlocks(), compare=False, repr=False)
    reference: Callable[[np.ndarray], np.ndarray] | None = field(default=None, compare=False, repr=False)
    """Kernels are checked against the `gguf` package. For a format that it cannot dequantize, this NumPy function
    takes its place. It turns uint8 [blocks, block_bytes] into float32 [blocks, block_size]."""
    reference_quantizer: Callable[[np.ndarray], np.ndarray] | None = field(default=None, compare=False, repr=False)
    """A floating-point format that `gguf` lacks needs this too. It turns float32 rows into uint8 [..., row bytes]."""

    def __str__(self) -> str:
        return self.name

    @property
    def quantized(self) -> bool:
        return self.code_bits > 0

    @property
    def bits(self) -> float:
        """The bits per value. For a centred format it leaves out the scales and means, which are stored apart."""
        return 8 * self.block_bytes / self.block_size

    @property
    def extra_bytes(self) -> int:
        """The number of bytes in a block that do not fill a 32-bit word."""
        return self.block_bytes % 4

    def row_bytes(self, values: int) -> int:
        return values // self.block_size * self.block_bytes

    @cache  # noqa: B019 - Formats live as long as the process.
    def row_code(self, prefix: str = "") -> str:
        """Return device code for rows of blocks in GGUF's layout. Every name that it defines starts with `prefix`."""
        before_reader = constants(IN_ROWS=True) + read_cl(__file__, "rows") + read_cl(__file__, "quantizers")
        return scoped(prefix, self._with_reader(before_reader, read_cl(__file__, "rows_values")))

    def interleaved_code(self, vectors: bool = False, in_registers: bool = False) -> str:
        """Return device code for weights whose rows are interleaved for matmul. See interleaved.cl.

        With `vectors` it reads a row in each vector lane, and otherwise one row. With `in_registers` it reads a block
        that was loaded before, and otherwise it reads memory.
        """
        layout = constants(IN_ROWS=False, VECTORS=vectors, IN_REGISTERS=in_registers)
        before_reader = layout + read_cl(__file__, "interleaved")
        if in_registers and not vectors:
            before_reader += read_cl(__file__, "fp16_pairs")
        return self._with_reader(before_reader, read_cl(__file__, "interleaved_values"))

    def xmx_code(self) -> str:
        """Return device code that dequantizes interleaved weights to FP16 for a GPU's matrix units."""
        return self.interleaved_code(in_registers=True) + read_cl(__file__, "xmx_weights")

    def gathered_code(self, prefix: str) -> str:
        """Return device code with which a CPU reads a KV cache row in each vector lane. Floats need none."""
        if not self.quantized:
            return ""
        return scoped(prefix, self.interleaved_code(vectors=True, in_registers=True))

    def _with_reader(self, before_reader: str, after_reader: str) -> str:
        """Put this format's reader between the code that it calls and the code that calls it."""
        description = constants(
            BLOCK_SIZE=self.block_size,
            BLOCK_BYTES=self.block_bytes,
            EXTRA_AT=self.extra_at,
            EXTRA_BYTES=self.extra_bytes,
            CODE_BITS=self.code_bits,
            SIGNED_CODES=self.signed,
            VALUES_PER_SCALE=self.values_per_scale,
            TWICE_ZERO_POINT=int(2 * self.zero_point),
            IQ4=self.table == "iq4",
            FP4=self.table == "fp4",
            CENTRED=self.centred,
        )
        helpers = read_cl(__file__, "codes")
        if self.grid:
            helpers += grid_code(self.name)
        reader = read_cl(__file__, "centred" if self.centred else f"formats/{self.name}")
        return description + before_reader + helpers + reader + after_reader
