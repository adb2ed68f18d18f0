"""The codebooks of the i-quants (IQ1, IQ2 and IQ3), as tables for grids.cl.

ggml calls a codebook a grid. Each of its points is four or eight small integers, that is one or two 32-bit words.
"""

from functools import cache

import numpy as np

from sycl_backend import constants, read_cl

# In a point's 16 bits, the nibble of each byte of a word starts at this bit. Two shifts then give each its own byte.
_NIBBLE_POSITIONS = [0, 8, 4, 12]


def _constant_array(name: str, data: np.ndarray) -> str:
    """Return the OpenCL C definition of an array of uint that has the bytes of `data`."""
    words = ", ".join(f"{word}u" for word in np.frombuffer(data.tobytes(), np.uint32))
    return f"constant uint {name}[] ALIGNED = {{{words}}};\n"


def _read_points(format_name: str) -> np.ndarray:
    """Return a format's grid as int8 [points, words, 4]. Grids are part of GGUF's definition, so `gguf` has them."""
    import gguf  # It is slow to import, and few models need it.

    definition = getattr(gguf.quants, format_name.upper())
    definition.init_grid()
    n_points, n_values = definition.grid.shape[-2:]
    return definition.grid.astype(np.int8).reshape(n_points, n_values // 4, 4)


def _pack_points(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pack each point into 16 bits, which is what AVX-512 can look up quickly.

    A grid has few distinct values, or levels. Nibble i of a packed point says which level byte i has in each word.
    Return the packed points as uint16 [points], and the level that each nibble stands for as int8 [words, 16].
    """
    levels = np.unique(points)
    bits_per_word = 4 // points.shape[1]
    word_shifts = np.arange(0, 4, bits_per_word)[:, None]
    nibbles = (np.searchsorted(levels, points) << word_shifts).sum(axis=1)
    packed = (nibbles << _NIBBLE_POSITIONS).sum(axis=1).astype(np.uint16)
    level_indices = (np.arange(16) >> word_shifts) & ((1 << bits_per_word) - 1)
    return packed, levels.take(level_indices, mode="clip")


@cache
def grid_code(format_name: str) -> str:
    """Return the text of grids.cl, with the constants and tables of one format before it."""
    points = _read_points(format_name)
    packed_points, nibble_levels = _pack_points(points)
    return (
        constants(N_POINTS=points.shape[0], POINT_WORDS=points.shape[1])
        + _constant_array("GRID", points)
        + _constant_array("GRID_SHORTS", packed_points)
        + _constant_array("GRID_LEVELS", nibble_levels)
        + read_cl(__file__, "grids")
    )
