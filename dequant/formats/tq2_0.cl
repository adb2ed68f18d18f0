// 64 bytes of bit pairs, then a half.
INLINE code_t codes(block_t block, int run, int word) { return bit_pairs(block, 0, run, word); }
INLINE real_t scale(block_t block, int run, int part) { return extra_fp16(block); }
INLINE real_t bias(block_t block, int run, int part) { return -extra_fp16(block); }
