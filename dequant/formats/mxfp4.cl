// An exponent, then 16 bytes of nibbles. Exponents 0 and 1, whose values are all below 1e-37, read as zero.
INLINE code_t codes(block_t block, int run, int word) { return fp4_codes(nibbles(block, 0, word)); }
INLINE real_t scale(block_t block, int run, int part) { return from_bits((max(widen_bits(extra_bits(block)), 1u) - 1u) << 23); }
INLINE real_t bias(block_t block, int run, int part) { return -FP4_ZERO * scale(block, run, part); }
