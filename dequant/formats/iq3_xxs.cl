// A half, 64 indices, then for each run a word of four times seven signs under a 4-bit scale.
INLINE field_t four_codes(block_t block, int run, int word) {
    return with_signs(grid_word(bits_at(block, 2 * run, 8 * word, 8)), with_parity(bits_at(block, 16 + run, 7 * (word >> 1), 7)), word);
}
INLINE code_t codes(block_t block, int run, int word) { return BY_WORDS(four_codes); }
INLINE real_t scale(block_t block, int run, int part) { return odd_times(field(block, 16 + run) >> 28, head_half(block)) * 0.25f; }
