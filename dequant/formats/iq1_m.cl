// The low bytes of 32 indices, a nibble for each with three upper bits under a shift's sign, then four times 16 bits:
// four 3-bit scales under one nibble of a half.
INLINE field_t four_codes(block_t block, int run, int word) {
    field_t upper = bits_at(block, 8, 16 * run + 4 * (word >> 1), 4);
    return in_eighths(half_of_point(bits_at(block, run, 8 * (word >> 1), 8) | (upper & 7u) << 8, word), upper >> 3);
}
INLINE code_t codes(block_t block, int run, int word) { return BY_WORDS(four_codes); }
INLINE real_t scale(block_t block, int run, int part) {
    field_t bits = 0;
    UNROLL for (int i = 0; i < 4; i++) bits |= bits_at(block, 12, 16 * i + 12, 4) << 4 * i;
    return odd_times(bits_at(block, 12, 16 * (run >> 1) + 6 * (run & 1) + 3 * part, 3), low_half(bits)) * 0.125f;
}
