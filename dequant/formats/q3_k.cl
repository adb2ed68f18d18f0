// 32 bytes in which bit r is the third bit of a code of run r, 64 bytes of bit pairs, 12 bytes of scales, then a half.
// Scale i, less 32, is a nibble of byte i % 8 under two bits of byte 8 + i % 4.
INLINE code_t codes(block_t block, int run, int word) {
    return bit_pairs(block, 8, run, word) | (read_code_words(block, word) >> run << 2 & 0x04040404u);
}
INLINE real_t scale(block_t block, int run, int part) {
    const int i = 2 * run + part;
    word_t six = bits_at(block, 24, 8 * (i & 7) + (i >> 3) * 4, 4) | bits_at(block, 26, 8 * (i & 3) + (i >> 2) * 2, 2) << 4;
    return to_real(six - 32u) * extra_fp16(block);
}
INLINE real_t bias(block_t block, int run, int part) { return -4 * scale(block, run, part); }
