// The reader of Q8_0. A block of 32 values has 34 bytes, in this order:
//
//   extra      The FP16 scale.
//   words 0-7  A signed byte for each code.
//
// A value is code * scale. The functions below take these indices:
//   sub    a sub-block of 32 values
//   word   a group of four codes in the sub-block, which fills one word once it is unpacked
//   part   a half of the sub-block
// A block is stored as 32-bit words. The bytes that fill no word are its extra bytes.
// ../codes.cl has the interface and the helpers.

INLINE code_t codes(block_t block, int sub, int word) {
    return read_code_words(block, word);
}

INLINE real_t scale(block_t block, int sub, int part) {
    return extra_fp16(block);
}

// IN_ROWS is set where blocks lie one after another, as in the KV cache. Only that layout has a quantizer.
#if IN_ROWS
// Quantizes the 32 values `x` into block `index` of a KV cache row, as ggml does.
INLINE void quantize(global uchar *row, int index, const float16 *x) {
    global uchar *block = row + index * BLOCK_BYTES;
    const float step = max16(MAX(fabs(x[0]), fabs(x[1]))) / 127;
    const float inverse = reciprocal(step);
    store_fp16(block, step);
    // Adding the float just below one half and then truncating rounds as roundf does: ties go away from zero.
    const float16 almost_half = 0x1.fffffep-2f;
    UNROLL
    for (int i = 0; i < 2; i++) {
        const int16 rounded = convert_int16(x[i] * inverse + copysign(almost_half, x[i]));
        vstore16(convert_char16(rounded), i, (global char *)block + 2);
    }
}
#endif
