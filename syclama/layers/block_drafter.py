"""The interface of a block drafter, such as DFlash, which guesses a whole block of tokens in one pass.

Its KV cache is not made from tokens. It is projected from the "taps": the inputs of a few layers of its target, which
is the model that it drafts for. A block is the text's last token, the "anchor", followed by mask tokens. It attends to
that cache and to itself, and the row of each mask gives the logits of its own position.
"""

from abc import abstractmethod
from typing import NamedTuple

from graphs.matmul import Matrix
from graphs.rows import Rows
from syclama.layers.decoder import Decoder
from syclama.layers.step import Step
from syclama.weights import Projection


class Selector(NamedTuple):
    """The weights with which DFlash2 picks one of each position's `top_k` tokens. See graphs/selector.cl."""

    top_k: int
    gate_proj: Projection  # It takes a position's final hidden state.
    predecessors: Matrix
    successors: Matrix


class BlockDrafter(Decoder):
    """A batch that has outputs is made of whole blocks. One without any only fills the cache."""

    block_size: int
    """The number of rows in a block, its anchor included."""
    mask_token: int
    tapped_layers: tuple[int, ...]
    """The target's layers whose inputs it reads, side by side in this order."""
    selector: Selector | None = None

    @abstractmethod
    def fill_cache(self, step: Step, taps: Rows) -> None:
        """Append each layer's keys and values for `taps`, [tokens, len(tapped_layers) * n_embd]."""
