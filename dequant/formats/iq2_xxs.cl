// The reader of IQ2_XXS. A block of 256 values has 66 bytes, in this order:
//
//   extra       An FP16 factor of all the scales.
//   words 0-15  Two words for each sub-block. The first has four indices. The second has four times seven signs, and
//               then a 4-bit scale.
//
// Each index picks eight magnitudes from a codebook of 256. Of each eight signs, seven are stored, and the last makes
// the number of negative values even.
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
    return bits_at(block, 2 * sub, 8 * point, 8);
}

INLINE word_t to_codes(word_t four, block_t block, int sub, int word) {
    const word_t signs = with_parity(bits_at(block, 2 * sub + 1, 7 * (word >> 1), 7));
    return with_signs(four, signs, word);
}

// For a 4-bit scale n, `odd_multiple` gives (2 * n + 1) * factor. The result is ggml's d * (0.5 + n) * 0.25.
INLINE real_t scale(block_t block, int sub, int part) {
    return odd_multiple(read_word(block, 2 * sub + 1) >> 28, extra_fp16(block)) * 0.125f;
}
