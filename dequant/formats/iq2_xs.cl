// A half, then for each point a 9-bit index under seven signs, then sixteen 4-bit scales.
INLINE field_t four_codes(block_t block, int run, int word) {
    field_t point = bits_at(block, 2 * run, 16 * (word >> 1), 16);
    return with_signs(half_of_point(point & 511u, word), with_parity(point >> 9), word);
}
INLINE code_t codes(block_t block, int run, int word) { return BY_WORDS(four_codes); }
INLINE real_t scale(block_t block, int run, int part) { return odd_times(bits_at(block, 16, 8 * run + 4 * part, 4), head_half(block)) * 0.125f; }
