"""The indexer of sparse attention: it scores a sequence's blocks of positions for each query, and takes the best."""

from graphs.selection.select import select_blocks
from graphs.selection.spec import SelectionSpec

__all__ = ["SelectionSpec", "select_blocks"]
