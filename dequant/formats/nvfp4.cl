// Four scales, then 8 bytes for each 16 values: the first eight in their low halves. The scale 127 stands for zero.
INLINE word_t four_nibbles(block_t block, int run, int word) {
    return read_word(block, 1 + 4 * run + (word >> 2) * 2 + (word & 1)) >> (word & 2) * 2 & 0x0f0f0f0fu;
}
INLINE code_t codes(block_t block, int run, int word) { return fp4_codes(BY_WORDS(four_nibbles)); }
INLINE real_t scale(block_t block, int run, int part) {
    word_t bits = bits_at(block, 0, 16 * run + 8 * part, 8);
    // Moved up, they are the exponent and mantissa of a half that is 256 times too small.
    return 128 * low_fp16(bits == 127u ? (word_t)0 : (bits & 127u) << 7);
}
INLINE real_t bias(block_t block, int run, int part) { return -FP4_ZERO * scale(block, run, part); }
