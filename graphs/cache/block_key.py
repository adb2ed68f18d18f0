"""How the indexer's key of one block of positions is stored.

A page of block keys has a row of `BlockKeyLayout.key_bytes` for each of its blocks, in order. The bytes are the same on
every device and for every page size.
"""

from dataclasses import dataclass

from sycl_backend import Error, constants, read_cl, round_up

MAX_INDEXER_HEAD_SIZE = 512
_SLICE_VALUES = 32  # XMX multiplies this many bytes at a time.
_FLOAT_BYTES = 4


@dataclass(frozen=True)
class BlockKeyLayout:
    """The size and type of a block's key, for which kernels are specialized.

    Attributes:
        quantized: The key is rotated by a Hadamard matrix, and rounded to signed bytes, which an f32 scale follows.
            Otherwise it is f32, which goes with an f32 cache.
    """

    head_dim: int
    quantized: bool

    def __post_init__(self) -> None:
        if not 0 < self.head_dim <= MAX_INDEXER_HEAD_SIZE:
            raise Error(f"an indexer's head size must be 1 to {MAX_INDEXER_HEAD_SIZE}, not {self.head_dim}")

    def __str__(self) -> str:
        return f"{'int8' if self.quantized else 'f32'} block keys of {self.head_dim}"

    @property
    def padded_dim(self) -> int:
        """The values in a stored key, which ends in zeros up to that."""
        return round_up(self.head_dim, _SLICE_VALUES)

    @property
    def rotation(self) -> int:
        """The order of the Hadamard matrix that rotates keys and queries, or 0 for no rotation."""
        return self.padded_dim & -self.padded_dim if self.quantized else 0

    @property
    def value_bytes(self) -> int:
        """The bytes of a key without its scale."""
        return self.padded_dim if self.quantized else _FLOAT_BYTES * self.padded_dim

    @property
    def key_bytes(self) -> int:
        return self.value_bytes + (_FLOAT_BYTES if self.quantized else 0)

    def code(self) -> str:
        """Return the device code that writes a key, block_key.cl."""
        sizes = constants(
            INDEX_DIM=self.head_dim,
            INDEX_PADDED=self.padded_dim,
            INDEX_QUANTIZED=self.quantized,
            INDEX_ROTATION=self.rotation,
            INDEX_VALUE_BYTES=self.value_bytes,
            INDEX_KEY_BYTES=self.key_bytes,
        )
        return sizes + read_cl(__file__, "block_key")
