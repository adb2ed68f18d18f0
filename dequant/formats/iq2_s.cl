// The reader of IQ2_S. A block of 256 values has 82 bytes, in this order:
//
//   extra        An FP16 factor of all the scales.
//   words 0-7    The low bytes of 32 indices.
//   words 8-15   A sign bit for each value.
//   words 16-17  The upper two bits of each index.
//   words 18-19  A 4-bit scale for each 16 values.
//
// Each index picks eight magnitudes from a codebook of 1,024.
//
// A value is code * scale. The functions below take these indices:
//   sub    a sub-block of 32 values
//   point  a codebook entry in the sub-block
//   word   a group of four codes in the sub-block, which fills one word once it is unpacked
//   part   a half of the sub-block
// ../grids.cl looks up each `point_index`, and passes the entry to `to_codes` four bytes at a time.
// A block is stored as 32-bit words. The bytes that fill no word are its extra bytes.
// ../codes.cl has the interface and the helpers.

INLINE word_t point_index(block_t block, int sub, int point) {
    const word_t low_bits = bits_at(block, sub, 8 * point, 8);
    const word_t high_bits = bits_at(block, 16, 8 * sub + 2 * point, 2);
    return low_bits | (high_bits << 8);
}

INLINE word_t to_codes(word_t four, block_t block, int sub, int word) {
    const word_t signs = bits_at(block, 8 + sub, 8 * (word >> 1), 8);
    return with_signs(four, signs, word);
}

// For a 4-bit scale n, `odd_multiple` gives (2 * n + 1) * factor. The result is ggml's d * (0.5 + n) * 0.25.
INLINE real_t scale(block_t block, int sub, int part) {
    return odd_multiple(bits_at(block, 18, 8 * sub + 4 * part, 4), extra_fp16(block)) * 0.125f;
}
