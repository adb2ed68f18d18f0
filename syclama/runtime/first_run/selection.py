"""Judges the blocks that an indexer has chosen on the card, in a way that allows for ties.

Two devices round differently, so they may rank blocks of nearly equal scores differently, and both be right. The CPU
therefore also chooses a few blocks fewer, and a few more. The card's choice must lie between those two.
"""

import numpy as np

_MIN_MARGIN = 3
_MARGIN_DIVISOR = 32


def counts_around(n_blocks: int) -> tuple[int, int, int]:
    """Return the numbers of blocks that the CPU chooses: fewer than the card, as many, and more."""
    margin = max(n_blocks // _MARGIN_DIVISOR, _MIN_MARGIN)
    return max(n_blocks - margin, 1), n_blocks, n_blocks + margin


def count_wrong_rows(found: np.ndarray, fewer: np.ndarray, same: np.ndarray, more: np.ndarray) -> int:
    """Count the queries whose `found` blocks no near-tie explains. All are int32 [query, blocks], with -1 for none."""
    # Too few blocks leave no margin below, so then not even the best one is required.
    has_margin = same.shape[1] - fewer.shape[1] >= _MIN_MARGIN
    n_wrong = 0
    for row, fewer_row, same_row, more_row in zip(found, fewer, same, more, strict=True):
        chosen = row[row != -1]
        is_right = len(np.unique(chosen)) == len(chosen) == np.count_nonzero(same_row != -1)
        is_right &= bool(np.isin(chosen, more_row).all())
        is_right &= not has_margin or bool(np.isin(fewer_row[fewer_row != -1], chosen).all())
        n_wrong += not is_right
    return n_wrong
