// A half, 64 indices, then for each run a word of four times seven signs under a 4-bit scale.
INLINE word_t point_index(block_t block, int run, int point) { return bits_at(block, 2 * run, 8 * point, 8); }
INLINE word_t to_codes(word_t four, block_t block, int run, int word) {
    return with_signs(four, with_parity(bits_at(block, 16 + run, 7 * (word >> 1), 7)), word);
}
INLINE real_t scale(block_t block, int run, int part) { return odd_times(read_word(block, 16 + run) >> 28, extra_fp16(block)) * 0.25f; }
