// A half, the low bytes of 32 indices, then 16 bits a run: four times three upper bits, a 3-bit scale, a shift's sign.
INLINE word_t point_index(block_t block, int run, int point) {
    return bits_at(block, run, 8 * point, 8) | bits_at(block, 8, 16 * run + 3 * point, 3) << 8;
}
INLINE word_t to_codes(word_t four, block_t block, int run, int word) {
    return in_eighths(four, bits_at(block, 8, 16 * run + 15, 1));
}
INLINE real_t scale(block_t block, int run, int part) { return odd_times(bits_at(block, 8, 16 * run + 12, 3), extra_fp16(block)) * 0.125f; }
