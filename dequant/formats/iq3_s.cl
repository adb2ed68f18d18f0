// A half, the low bytes of 64 indices, their upper bits, 256 signs, then eight 4-bit scales.
INLINE word_t point_index(block_t block, int run, int point) {
    return bits_at(block, 2 * run, 8 * point, 8) | bits_at(block, 16, 8 * run + point, 1) << 8;
}
INLINE word_t to_codes(word_t four, block_t block, int run, int word) {
    return with_signs(four, bits_at(block, 18 + run, 8 * (word >> 1), 8), word);
}
INLINE real_t scale(block_t block, int run, int part) { return odd_times(bits_at(block, 26, 4 * run, 4), extra_fp16(block)); }
