// Two halves, 12 bytes of scales and minima, then 128 bytes of nibbles in which two runs share each 32 bytes.
INLINE code_t codes(block_t block, int run, int word) { return paired_nibbles(block, 4, run, word); }
INLINE real_t scale(block_t block, int run, int part) { return six_bit_factor(block, run, 0); }
INLINE real_t bias(block_t block, int run, int part) { return -six_bit_factor(block, run, 1); }
