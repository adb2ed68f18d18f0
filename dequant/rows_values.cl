// `dequantize16` gives values 16 * index onwards of a row. `quantize` stores QUANTIZE_SIZE of them, from QUANTIZE_SIZE * index onwards.
#define QUANTIZE_SIZE (CODE_BITS ? 32 : 16)

#if CODE_BITS
INLINE float16 dequantize16(global const uchar *row, uint index) {
    block_t block = row + index / (BLOCK_SIZE / 16) * BLOCK_BYTES;
    int run = index / 2 % (BLOCK_SIZE / 32), part = index % 2;
    code_t words = codes(block, run, 4 * part);
#if SIGNED_CODES
    return convert_float16(as_char16(words)) * scale(block, run, part);
#else
    return fma(convert_float16(as_uchar16(words)), (float16)scale(block, run, part), (float16)bias(block, run, part));
#endif
}
#endif

// No value of the row's `count` is larger than this. For a cache type's blocks, their scales tell.
INLINE float bound(global const uchar *row, const int count) {
    float peak = 0;
#if CODE_BITS
    _Pragma("unroll 4") for (block_t block = row; block < row + count / BLOCK_SIZE * BLOCK_BYTES; block += BLOCK_BYTES) {
#if SIGNED_CODES
        peak = fmax(peak, 128 * fabs(scale(block, 0, 0)));
#else
        peak = fmax(peak, fma(fabs(scale(block, 0, 0)), 1 << CODE_BITS, fabs(bias(block, 0, 0))));
#endif
    }
#else
    NO_UNROLL for (int i = 0; i < count / 16; i++) peak = fmax(peak, max16(fabs(dequantize16(row, i))));
#endif
    return peak;
}
