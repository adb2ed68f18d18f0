// A half, each run's two upper bits of scale, each run's lower nibble, then 16 bytes of nibbles for each run.
INLINE code_t codes(block_t block, int run, int word) { return look_up(as_uint4(IQ4_LEVELS), nibbles(block, 2 + 4 * run, word)); }
INLINE real_t scale(block_t block, int run, int part) {
    return to_real((bits_at(block, 1, 4 * run, 4) | bits_at(block, 0, 16 + 2 * run, 2) << 4) - 32u) * low_fp16(read_word(block, 0));
}
