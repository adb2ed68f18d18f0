"""Measures how far a kernel's result lies from its reference, for the tuner's trials and for syclama-test-ops."""

import numpy as np

# Rounding errors scatter, so one row may have this many times the error that is allowed on average. For a row of
# five values whose errors are at the limit, chance passes that once in 10^9.
ROW_ALLOWANCE = 10

_TINY = 1e-300


def nmse(found: np.ndarray, expected: np.ndarray) -> float:
    """Return the normalized mean squared error (NMSE) of a whole result."""
    expected = expected.astype(np.float64)
    return float(np.square(found - expected).sum() / max(np.square(expected).sum(), _TINY))


def worst_row_nmse(found: np.ndarray, expected: np.ndarray) -> float:
    """Return the largest NMSE of a row, since one wrong row among thousands vanishes in the mean.

    A row that is smaller than the average one is measured against that, because its terms may have cancelled.
    """
    if not expected.size:
        return 0.0
    expected = expected.astype(np.float64)
    squares = np.square(expected).sum(-1)
    errors = np.square(found - expected).sum(-1)
    return float(np.max(errors / np.maximum(squares, max(squares.mean(), _TINY))))


def why_wrong(found: np.ndarray, expected: np.ndarray, limit: float) -> str | None:
    """Describe the error that is over `limit`, or return None. A NaN is over any limit."""
    with np.errstate(all="ignore"):
        whole = nmse(found, expected)
        worst_row = worst_row_nmse(found, expected)
    if not whole <= limit:
        return f"an NMSE of {whole:.2e}, over {limit:.0e}"
    if not worst_row <= ROW_ALLOWANCE * limit:
        return f"an NMSE of {worst_row:.2e} in one row, over {ROW_ALLOWANCE * limit:.0e}"
    return None
