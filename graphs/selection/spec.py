"""The description of one selection of blocks."""

from dataclasses import dataclass

from graphs.cache.block_key import BlockKeyLayout
from sycl_backend import Error


@dataclass(frozen=True)
class SelectionSpec:
    """The sizes of one selection over a batch of sequences. It names no memory."""

    layout: BlockKeyLayout
    n_heads: int
    """The number of the indexer's query heads. They all share a block's one key."""
    block_size: int
    """The number of positions in a block."""
    n_blocks: int
    """The budget: a query chooses this many finished blocks."""
    page_size: int
    """The number of positions in a page of the cache."""
    n_keys: int
    """No sequence has more positions than this. The closer that bound is, the more queries are scored in one launch."""
    n_rows: int
    """The number of queries of all sequences together."""
    n_sequences: int = 1

    def __post_init__(self) -> None:
        if self.n_heads < 1 or self.n_blocks < 1:
            raise Error(f"an indexer needs a head and a block to choose, and has {self.n_heads} and {self.n_blocks}")
        if self.block_size < 1 or self.page_size % self.block_size:
            raise Error(f"an indexer's blocks of {self.block_size} positions must divide a page of {self.page_size}")

    @property
    def max_finished_blocks(self) -> int:
        return self.n_keys // self.block_size
