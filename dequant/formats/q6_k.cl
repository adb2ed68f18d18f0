// 128 bytes of low nibbles, 64 bytes of upper bit pairs, 16 signed scales, then a half. Each half of the block has
// 64 bytes of nibbles, the low ones for its runs 0 and 1 and the high ones for 2 and 3, and 32 bytes of pairs.
INLINE code_t codes(block_t block, int run, int word) {
    code_t low = read_code_words(block, (run >> 2) * 16 + (run & 1) * 8 + word) >> (run & 2) * 2 & 0x0f0f0f0fu;
    return low | (read_code_words(block, 32 + (run >> 2) * 8 + word) >> (run & 3) * 2 << 4 & 0x30303030u);
}
INLINE real_t scale(block_t block, int run, int part) {
    word_t shifted = read_word(block, 48 + (run >> 1)) << (24 - 8 * ((run & 1) * 2 + part));
    return to_real(shifted & 0xff000000u) * (extra_fp16(block) * 0x1p-24f);
}
INLINE real_t bias(block_t block, int run, int part) { return -32 * scale(block, run, part); }
