// A half, the low bytes of 64 indices, their upper bits, 256 signs, then eight 4-bit scales.
INLINE field_t four_codes(block_t block, int run, int word) {
    field_t index = bits_at(block, 2 * run, 8 * word, 8) | bits_at(block, 16, 8 * run + word, 1) << 8;
    return with_signs(grid_word(index), bits_at(block, 18 + run, 8 * (word >> 1), 8), word);
}
INLINE code_t codes(block_t block, int run, int word) { return BY_WORDS(four_codes); }
INLINE real_t scale(block_t block, int run, int part) { return odd_times(bits_at(block, 26, 4 * run, 4), head_half(block)); }
