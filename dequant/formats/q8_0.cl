// A half scale, then 32 signed bytes.
INLINE code_t codes(block_t block, int run, int word) { return read_code_words(block, word); }
INLINE real_t scale(block_t block, int run, int part) { return extra_fp16(block); }

#if IN_ROWS
INLINE void quantize(global uchar *row, int index, const float16 *x) {
    global uchar *block = row + index * BLOCK_BYTES;
    float step = max16(MAX(fabs(x[0]), fabs(x[1]))) / 127, inverse = reciprocal(step);
    put_half(block, step);
    // Adding the float just below a half, then truncating, rounds halves away from zero.
    UNROLL for (int i = 0; i < 2; i++) {
        int16 rounded = convert_int16(x[i] * inverse + copysign((float16)0x1.fffffep-2f, x[i]));
        vstore16(convert_char16(rounded), i, (global char *)block + 2);
    }
}
#endif
