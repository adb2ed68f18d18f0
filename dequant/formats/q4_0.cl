// A half scale, then 16 bytes of nibbles.
INLINE code_t codes(block_t block, int run, int word) { return nibbles(block, 0, word); }
INLINE real_t scale(block_t block, int run, int part) { return extra_fp16(block); }
INLINE real_t bias(block_t block, int run, int part) { return -8 * extra_fp16(block); }

#if IN_ROWS
INLINE void quantize(global uchar *row, int index, const float16 *x) {
    global uchar *block = row + index * BLOCK_BYTES;
    float step = extreme(x) / -8, inverse = reciprocal(step);
    put_half(block, step);
    put_nibbles(block + 2, truncate_to(x[0] * inverse + 8.5f, 15), truncate_to(x[1] * inverse + 8.5f, 15));
}
#endif
