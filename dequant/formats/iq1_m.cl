// The reader of IQ1_M. A block of 256 values has 56 bytes, in this order:
//
//   words 0-7    The low bytes of 32 indices.
//   words 8-11   A nibble for each index: its upper three bits, and the sign of its shift.
//   words 12-13  Four times 16 bits. Each has four 3-bit scales, and then one nibble of an FP16 factor of all the
//                scales.
//
// Each index picks eight values of -1, 0 or 1 from a codebook of 2,048, and these are shifted up or down by an eighth.
// A code is 8 times such a value.
//
// A value is code * scale. The functions below take these indices:
//   sub    a sub-block of 32 values
//   point  a codebook entry in the sub-block
//   word   a group of four codes in the sub-block, which fills one word once it is unpacked
//   part   a half of the sub-block
// ../grids.cl looks up each `point_index`, and passes the entry to `to_codes` four bytes at a time.
// A block is stored as 32-bit words.
// ../codes.cl has the interface and the helpers.

INLINE word_t point_index(block_t block, int sub, int point) {
    const word_t low_bits = bits_at(block, sub, 8 * point, 8);
    const word_t high_bits = bits_at(block, 8, 16 * sub + 4 * point, 3);
    return low_bits | (high_bits << 8);
}

INLINE word_t to_codes(word_t four, block_t block, int sub, int word) {
    const word_t shift_down = bits_at(block, 8, 16 * sub + 4 * (word >> 1) + 3, 1);
    return in_eighths(four, shift_down);
}

INLINE real_t scale(block_t block, int sub, int part) {
    word_t factor_bits = 0;
    UNROLL
    for (int i = 0; i < 4; i++) {
        factor_bits |= bits_at(block, 12, 16 * i + 12, 4) << (4 * i);
    }
    const word_t number = bits_at(block, 12, 16 * (sub >> 1) + 6 * (sub & 1) + 3 * part, 3);
    return odd_multiple(number, low_fp16(factor_bits)) * 0.125f;
}
