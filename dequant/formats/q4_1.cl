// A half scale, a half minimum, then 16 bytes of nibbles.
INLINE code_t codes(block_t block, int run, int word) { return nibbles(block, 1, word); }
INLINE real_t scale(block_t block, int run, int part) { return low_fp16(read_word(block, 0)); }
INLINE real_t bias(block_t block, int run, int part) { return low_fp16(read_word(block, 0) >> 16); }

#if IN_ROWS
INLINE void quantize(global uchar *row, int index, const float16 *x) {
    global uchar *block = row + index * BLOCK_BYTES;
    float low = lowest(x), step = (highest(x) - low) / 15, inverse = reciprocal(step);
    put_half(block, step);
    put_half(block + 2, low);
    put_nibbles(block + 4, truncate_to((x[0] - low) * inverse + 0.5f, 15), truncate_to((x[1] - low) * inverse + 0.5f, 15));
}
#endif
