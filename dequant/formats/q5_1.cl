// A half scale, a half minimum, 32 fifth bits, then 16 bytes of nibbles.
INLINE code_t codes(block_t block, int run, int word) { return nibbles(block, 2, word) | fifth_bits(read_word(block, 1), word); }
INLINE real_t scale(block_t block, int run, int part) { return low_fp16(read_word(block, 0)); }
INLINE real_t bias(block_t block, int run, int part) { return low_fp16(read_word(block, 0) >> 16); }

#if IN_ROWS
INLINE void quantize(global uchar *row, int index, const float16 *x) {
    global uchar *block = row + index * BLOCK_BYTES;
    float low = lowest(x), step = (highest(x) - low) / 31, inverse = reciprocal(step);
    int16 first = truncate_to((x[0] - low) * inverse + 0.5f, 31), second = truncate_to((x[1] - low) * inverse + 0.5f, 31);
    put_half(block, step);
    put_half(block + 2, low);
    put_fifth_bits(block + 4, first, second);
    put_nibbles(block + 8, first, second);
}
#endif
