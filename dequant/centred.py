"""The centred KV cache types kv4, kv3 and kv2, which are our own and not ggml's.

A row of K or V is rotated with a Hadamard matrix, and each channel's mean over a page of 64 positions (its centre) is
subtracted. What is left is rounded to evenly spaced levels. The page keeps the centres and a step for each row, so a
block of 32 values holds nothing but codes. centred.cl reads and writes the blocks.
"""

from dequant.format import Format

_BLOCK_SIZE = 32


def _centred_format(stored_bits: int, code_bits: int) -> Format:
    return Format(
        f"kv{stored_bits}",
        _BLOCK_SIZE,
        _BLOCK_SIZE * stored_bits // 8,
        code_bits=code_bits,
        zero_point=(2**code_bits - 1) / 2,
        centred=True,
    )


_FORMATS = (
    _centred_format(stored_bits=4, code_bits=4),
    _centred_format(stored_bits=3, code_bits=3),
    # kv2 is a trellis code: it stores two bits for each value, which decode to a code of three bits.
    _centred_format(stored_bits=2, code_bits=3),
)
CENTRED_FORMATS = {format.name: format for format in _FORMATS}
