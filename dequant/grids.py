"""The tables that grids.cl looks points up in."""

from functools import cache

import numpy as np

from sycl_backend import constants, read_cl


def _table(name: str, data: np.ndarray) -> str:
    words = ", ".join(f"{word}u" for word in np.frombuffer(data.tobytes(), np.uint32))
    return f"constant uint {name}[] ALIGNED = {{{words}}};\n"


@cache
def grid_code(name: str) -> str:
    """The grids are part of GGUF's definition, and the `gguf` package has them. It is slow to import."""
    import gguf

    definition = getattr(gguf.quants, name.upper())
    definition.init_grid()
    n_points, n_words = definition.grid.shape[-2], definition.grid.shape[-1] // 4
    points = definition.grid.astype(np.int8).reshape(n_points, n_words, 4)
    # A point's short has a nibble for each byte of a word, which picks that byte's level in every word.
    levels, shifts = np.unique(points), np.arange(0, 4, 4 // n_words)[:, None]
    nibbles = (np.searchsorted(levels, points) << shifts).sum(axis=1)
    shorts = (nibbles << [0, 8, 4, 12]).sum(axis=1).astype(np.uint16)
    picked = levels.take(np.arange(16) >> shifts & (1 << 4 // n_words) - 1, mode="clip")
    tables = _table("GRID", points) + _table("GRID_SHORTS", shorts) + _table("GRID_LEVELS", picked)
    return constants(N_POINTS=n_points, POINT_WORDS=n_words) + tables + read_cl(__file__, "grids")
