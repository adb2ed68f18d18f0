// A half, the low bytes of 32 indices, then 16 bits a run: four times three upper bits, a 3-bit scale, a shift's sign.
INLINE field_t four_codes(block_t block, int run, int word) {
    field_t index = bits_at(block, run, 8 * (word >> 1), 8) | bits_at(block, 8, 16 * run + 3 * (word >> 1), 3) << 8;
    return in_eighths(half_of_point(index, word), bits_at(block, 8, 16 * run + 15, 1));
}
INLINE code_t codes(block_t block, int run, int word) { return BY_WORDS(four_codes); }
INLINE real_t scale(block_t block, int run, int part) { return odd_times(bits_at(block, 8, 16 * run + 12, 3), head_half(block)) * 0.125f; }
