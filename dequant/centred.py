"""kv4, kv3 and kv2: cache types of our own, for rows that are rotated, and centred on their group's mean."""

from dequant.format import Format

CENTRED_FORMATS = {
    f"kv{bits}": Format(f"kv{bits}", 32, 4 * bits, code_bits=wide, zero_point=(2**wide - 1) / 2, centred=True)
    for bits, wide in ((4, 4), (3, 3), (2, 3))
}
