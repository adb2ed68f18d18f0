// A half scale, 32 fifth bits, then 16 bytes of nibbles.
INLINE code_t codes(block_t block, int run, int word) { return nibbles(block, 1, word) | fifth_bits(read_word(block, 0), word); }
INLINE real_t scale(block_t block, int run, int part) { return extra_fp16(block); }
INLINE real_t bias(block_t block, int run, int part) { return -16 * extra_fp16(block); }

#if IN_ROWS
INLINE void quantize(global uchar *row, int index, const float16 *x) {
    global uchar *block = row + index * BLOCK_BYTES;
    float step = extreme(x) / -16, inverse = reciprocal(step);
    int16 first = truncate_to(x[0] * inverse + 16.5f, 31), second = truncate_to(x[1] * inverse + 16.5f, 31);
    put_half(block, step);
    put_fifth_bits(block + 2, first, second);
    put_nibbles(block + 6, first, second);
}
#endif
