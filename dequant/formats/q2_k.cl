// The reader of Q2_K. A block of 256 values has 84 bytes, in this order:
//
//   words 0-3   A byte for each 16 values: the scale in its low nibble, and in its high one the minimum, which is
//               subtracted.
//   words 4-19  Two bits for each code. Each 32 bytes hold four sub-blocks, the first in their lowest bits.
//   word 20     Two FP16 factors: d for all the scales, and dmin for all the minimums.
//
// A value is code * scale + bias. The functions below take these indices:
//   sub    a sub-block of 32 values
//   word   a group of four codes in the sub-block, which fills one word once it is unpacked
//   part   a half of the sub-block
// A block is stored as 32-bit words.
// ../codes.cl has the interface and the helpers.

INLINE code_t codes(block_t block, int sub, int word) {
    return bit_pairs(block, 4, sub, word);
}

INLINE real_t scale(block_t block, int sub, int part) {
    return to_real(bits_at(block, 0, 16 * sub + 8 * part, 4)) * low_fp16(read_word(block, 20));
}

INLINE real_t bias(block_t block, int sub, int part) {
    return to_real(bits_at(block, 0, 16 * sub + 8 * part + 4, 4)) * -low_fp16(read_word(block, 20) >> 16);
}
