// 16 bytes that each hold a scale under a minimum, 64 bytes of bit pairs, then a half for scales and one for minima.
INLINE code_t codes(block_t block, int run, int word) { return bit_pairs(block, 4, run, word); }
INLINE real_t scale(block_t block, int run, int part) {
    return to_real(bits_at(block, 0, 16 * run + 8 * part, 4)) * low_fp16(read_word(block, 20));
}
INLINE real_t bias(block_t block, int run, int part) {
    return to_real(bits_at(block, 0, 16 * run + 8 * part + 4, 4)) * -low_fp16(read_word(block, 20) >> 16);
}
