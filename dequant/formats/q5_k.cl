// As Q4_K, with 32 bytes before the nibbles: bit r of byte i is the fifth bit of code i of run r.
INLINE code_t codes(block_t block, int run, int word) {
    return paired_nibbles(block, 12, run, word) | (read_code_words(block, 4 + word) >> run << 4 & 0x10101010u);
}
INLINE real_t scale(block_t block, int run, int part) { return six_bit_factor(block, run, 0); }
INLINE real_t bias(block_t block, int run, int part) { return -six_bit_factor(block, run, 1); }
