// The reader and writer of BF16. It is the upper 16 bits of a single-precision float. With IN_ROWS the values lie one
// after another, as in a GGUF file or the KV cache. Otherwise they are weights that were repacked for matmul: see
// ../interleaved.cl.
#if IN_ROWS
// Rounds the `bits` of a float to nearest, with ties to even. A NaN could round to infinity, so it is cut and made
// quiet instead. This is a macro because it serves both vectors and single values.
#define ROUND_TO_BF16(bits) \
    (((bits) & 0x7fffffffu) > 0x7f800000u ? ((bits) >> 16) | 64u : ((bits) + 0x7fffu + (((bits) >> 16) & 1u)) >> 16)

// Returns 16 values, from value 16 * index on.
INLINE float16 dequantize16(global const uchar *row, uint index) {
    return as_float16(convert_uint16(vload16(index, (global const ushort *)row)) << 16);
}

// Stores 16 values, from value 16 * index on.
INLINE void quantize(global uchar *row, int index, const float16 *x) {
    vstore16(convert_ushort16(ROUND_TO_BF16(as_uint16(*x))), index, (global ushort *)row);
}

INLINE float read_one(global const uchar *row, int index) {
    return as_float((uint)((global const ushort *)row)[index] << 16);
}

INLINE void write_one(global uchar *row, int index, float x) {
    ((global ushort *)row)[index] = ROUND_TO_BF16(as_uint(x));
}
#else
// Matmul reads every format by blocks, through `block_t`. Depending on the kernel, that stands for one weight row's
// block or for the same block of several rows, and `real_t` is a float or a vector with a lane for each row.
// In this format a block is one value.
// It fills no 32-bit word, so it is read as the block's extra bytes.
INLINE real_t float_value(block_t block) {
    return from_bits(extra_bits(block) << 16);
}
#endif
