// A half, the low bytes of 32 indices, their signs, their two upper bits, then sixteen 4-bit scales.
INLINE field_t four_codes(block_t block, int run, int word) {
    const int point = 4 * run + (word >> 1);
    field_t index = bits_at(block, 0, 8 * point, 8) | bits_at(block, 16, 2 * point, 2) << 8;
    return with_signs(half_of_point(index, word), bits_at(block, 8, 8 * point, 8), word);
}
INLINE code_t codes(block_t block, int run, int word) { return BY_WORDS(four_codes); }
INLINE real_t scale(block_t block, int run, int part) { return odd_times(bits_at(block, 18, 8 * run + 4 * part, 4), head_half(block)) * 0.125f; }
