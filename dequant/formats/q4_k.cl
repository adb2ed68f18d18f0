// The reader of Q4_K. A block of 256 values has 144 bytes, in this order:
//
//   word 0      Two FP16 factors: d for all the scales, and dmin for all the minimums.
//   words 1-3   A 6-bit scale and a 6-bit minimum for each sub-block. The minimum is subtracted.
//   words 4-35  A nibble for each code. Each 32 bytes hold two sub-blocks, the first in their low nibbles.
//
// A value is code * scale + bias. The functions below take these indices:
//   sub    a sub-block of 32 values
//   word   a group of four codes in the sub-block, which fills one word once it is unpacked
//   part   a half of the sub-block
// A block is stored as 32-bit words.
// ../codes.cl has the interface and the helpers.

INLINE code_t codes(block_t block, int sub, int word) {
    return paired_nibbles(block, 4, sub, word);
}

INLINE real_t scale(block_t block, int sub, int part) {
    return six_bit_factor(block, sub, K_QUANT_SCALE);
}

INLINE real_t bias(block_t block, int sub, int part) {
    return -six_bit_factor(block, sub, K_QUANT_MINIMUM);
}
