// Dequantizes a row of blocks in GGUF's layout, with the format's reader: `codes`, `scale` and `bias` (see codes.cl).
// A floating-point format has no codes, and defines `dequantize16` itself.
//
// Constants from format.py: BLOCK_SIZE, BLOCK_BYTES, CODE_BITS (0 for floating point) and SIGNED_CODES.

// A call of a format's `quantize(row, index, x)` stores this many values, from value QUANTIZE_SIZE * index on.
#define QUANTIZE_SIZE (CODE_BITS ? 32 : 16)

#if CODE_BITS
// Returns 16 values of the row, from value 16 * index on.
INLINE float16 dequantize16(global const uchar *row, uint index) {
    const block_t block = row + index / (BLOCK_SIZE / 16) * BLOCK_BYTES;
    const int sub = index / 2 % (BLOCK_SIZE / 32);  // The sub-block of 32 values.
    const int part = index % 2;                     // Its first or second 16 values.
    const code_t words = codes(block, sub, 4 * part);
#if SIGNED_CODES
    return convert_float16(as_char16(words)) * scale(block, sub, part);
#else
    return fma(convert_float16(as_uchar16(words)), (float16)scale(block, sub, part), (float16)bias(block, sub, part));
#endif
}
#endif
