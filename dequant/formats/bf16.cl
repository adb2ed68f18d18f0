#if IN_ROWS
// Rounds to nearest even, and keeps a NaN from rounding into infinity.
#define NARROW(bits) ((bits & 0x7fffffffu) > 0x7f800000u ? bits >> 16 | 64u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16)

INLINE float16 dequantize16(global const uchar *row, uint index) {
    return as_float16(convert_uint16(vload16(index, (global const ushort *)row)) << 16);
}
INLINE void quantize(global uchar *row, int index, const float16 *x) {
    vstore16(convert_ushort16(NARROW(as_uint16(*x))), index, (global ushort *)row);
}
INLINE float read_one(global const uchar *row, int index) { return as_float((uint)((global const ushort *)row)[index] << 16); }
INLINE void write_one(global uchar *row, int index, float x) { ((global ushort *)row)[index] = NARROW(as_uint(x)); }
#else
INLINE real_t float_value(block_t block) { return from_bits(widen_bits(extra_bits(block)) << 16); }
#endif
