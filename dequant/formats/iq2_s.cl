// A half, the low bytes of 32 indices, their signs, their two upper bits, then sixteen 4-bit scales.
INLINE word_t point_index(block_t block, int run, int point) {
    return bits_at(block, run, 8 * point, 8) | bits_at(block, 16, 8 * run + 2 * point, 2) << 8;
}
INLINE word_t to_codes(word_t four, block_t block, int run, int word) {
    return with_signs(four, bits_at(block, 8 + run, 8 * (word >> 1), 8), word);
}
INLINE real_t scale(block_t block, int run, int part) { return odd_times(bits_at(block, 18, 8 * run + 4 * part, 4), extra_fp16(block)) * 0.125f; }
