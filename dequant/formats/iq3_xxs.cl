// A half, 64 indices, then for each run a word of four times seven signs under a 4-bit scale.
INLINE field_t point_index(block_t block, int run, int point) { return bits_at(block, 2 * run, 8 * point, 8); }
INLINE field_t to_codes(field_t four, block_t block, int run, int word) {
    return with_signs(four, with_parity(bits_at(block, 16 + run, 7 * (word >> 1), 7)), word);
}
INLINE real_t scale(block_t block, int run, int part) { return odd_times(field(block, 16 + run) >> 28, head_half(block)) * 0.25f; }
