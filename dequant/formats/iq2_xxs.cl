// A half, then for each run four indices, and a word of four times seven signs under a 4-bit scale.
INLINE field_t four_codes(block_t block, int run, int word) {
    field_t signs = with_parity(bits_at(block, 2 * run + 1, 7 * (word >> 1), 7));
    return with_signs(half_of_point(bits_at(block, 2 * run, 8 * (word >> 1), 8), word), signs, word);
}
INLINE code_t codes(block_t block, int run, int word) { return BY_WORDS(four_codes); }
INLINE real_t scale(block_t block, int run, int part) { return odd_times(field(block, 2 * run + 1) >> 28, head_half(block)) * 0.125f; }
