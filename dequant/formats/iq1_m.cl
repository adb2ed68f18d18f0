// The low bytes of 32 indices, a nibble for each with three upper bits under a shift's sign, then four times 16 bits:
// four 3-bit scales under one nibble of a half.
INLINE word_t point_index(block_t block, int run, int point) {
    return bits_at(block, run, 8 * point, 8) | bits_at(block, 8, 16 * run + 4 * point, 3) << 8;
}
INLINE word_t to_codes(word_t four, block_t block, int run, int word) {
    return in_eighths(four, bits_at(block, 8, 16 * run + 4 * (word >> 1) + 3, 1));
}
INLINE real_t scale(block_t block, int run, int part) {
    word_t bits = 0;
    UNROLL for (int i = 0; i < 4; i++) bits |= bits_at(block, 12, 16 * i + 12, 4) << 4 * i;
    return odd_times(bits_at(block, 12, 16 * (run >> 1) + 6 * (run & 1) + 3 * part, 3), low_fp16(bits)) * 0.125f;
}
