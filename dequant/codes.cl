// Pieces that quantized formats' readers share. A reader defines, for run `run` of 32 values in a block:
//   codes(block, run, word)  codes 4 * word to 4 * word + 3, a byte each
//   scale(block, run, part)  and, unless its codes are signed, bias(...): `part` is 0 for the first 16 values, else 1
// The same reader serves rows and interleaved lanes, since it reaches the block only through rows.cl or lanes.cl.
#if CODE_BITS
// Sixteen bytes from word `first` on hold codes 0 to 15 in their low halves and 16 to 31 in their high halves.
INLINE code_t nibbles(block_t block, int first, int word) {
    return code_word(block, first + (word & 3)) >> (word & 4) & 0x0f0f0f0fu;
}

// Bit i of `bits` is the fifth bit of code i. The multiplication moves four of them to bit 4 of four bytes.
INLINE code_t fifth_bits(field_t bits, int word) {
    return ((code_t)bits >> 4u * word_number(word) & 15u) * 0x02040810u & 0x10101010u;
}
#endif
