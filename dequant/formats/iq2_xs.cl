// A half, then for each point a 9-bit index under seven signs, then sixteen 4-bit scales.
INLINE word_t point_index(block_t block, int run, int point) { return bits_at(block, 2 * run, 16 * point, 9); }
INLINE word_t to_codes(word_t four, block_t block, int run, int word) {
    return with_signs(four, with_parity(bits_at(block, 2 * run, 16 * (word >> 1) + 9, 7)), word);
}
INLINE real_t scale(block_t block, int run, int part) { return odd_times(bits_at(block, 16, 8 * run + 4 * part, 4), extra_fp16(block)) * 0.125f; }
