// Pieces that quantized formats' readers share. A reader defines, for run `run` of 32 values in a block:
//   codes(block, run, word)  codes 4 * word to 4 * word + 3, a byte each
//   scale(block, run, part)  and, unless its codes are signed, bias(...): `part` is 0 for the first 16 values, else 1
// The same reader serves rows and interleaved lanes, since it reaches the block only through rows.cl or lanes.cl.
#if CODE_BITS
#define IQ4_LEVELS ((char16)(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))

// `codes` from a function of (block, run, word) that gives one word, for formats whose words have little in common.
#if IN_ROWS
#define BY_WORDS(one) (code_t)(one(block, run, word), one(block, run, word + 1), one(block, run, word + 2), one(block, run, word + 3))
#else
#define BY_WORDS(one) one(block, run, word)
#endif

// `count` bits that lie `at` bits past the start of word `first`, and within one word.
INLINE word_t bits_at(block_t block, int first, int at, const int count) {
    return read_word(block, first + (at >> 5)) >> (at & 31) & (1u << count) - 1;
}

// From word `first` on, each 32 bytes hold four runs, two bits a code.
INLINE code_t bit_pairs(block_t block, int first, int run, int word) {
    return read_code_words(block, first + (run >> 2) * 8 + word) >> (run & 3) * 2 & 0x03030303u;
}

// Sixteen bytes from word `first` on hold codes 0 to 15 in their low halves and 16 to 31 in their high halves.
INLINE code_t nibbles(block_t block, int first, int word) {
    return read_code_words(block, first + (word & 3)) >> (word & 4) & 0x0f0f0f0fu;
}

// Bit i of `bits` is the fifth bit of code i. The multiplication moves four of them to bit 4 of four bytes.
INLINE code_t fifth_bits(word_t bits, int word) {
    return ((code_t)bits >> 4u * word_number(word) & 15u) * 0x02040810u & 0x10101010u;
}

// Each byte of `indices`, 0 to 15, picks a byte of `table`.
INLINE code_t look_up(uint4 table, code_t indices) {
#if X86 && IN_ROWS
    return as_uint4(look_up16(as_char16(table), as_char16(indices)));
#elif X86 && VECTORS
    return look_up_lanes(table, indices);
#else
    code_t found = 0;
    UNROLL for (int shift = 0; shift < 32; shift += 8) {
        code_t index = indices >> shift;
        code_t low = (index & 4u) != 0 ? (code_t)table.y : (code_t)table.x, high = (index & 4u) != 0 ? (code_t)table.w : (code_t)table.z;
        found |= (((index & 8u) != 0 ? high : low) >> 8u * (index & 3u) & 255u) << shift;
    }
    return found;
#endif
}

// Twice the value of each E2M1 float, plus FP4_ZERO, since unsigned codes multiply faster.
#define FP4_ZERO 12
INLINE code_t fp4_codes(code_t floats) {
#if GPU_FAMILY
    // The magnitudes count 0 to 4, and then go on 6, 8, 12. Arithmetic takes half the instructions of a table.
    const code_t past_four = floats & (floats >> 2 & 0x01010101u) * 3u, negative = (floats >> 3 & 0x01010101u) * 15u;
    const code_t magnitudes = (floats & 0x07070707u) + past_four + (past_four & past_four << 1 & 0x02020202u);
    return (magnitudes ^ negative) + FP4_ZERO * 0x01010101u - negative;
#else
    return look_up(as_uint4((char16)(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12) + (char)FP4_ZERO), floats);
#endif
}

// Q4_K and Q5_K: from word `first` on, each 32 bytes hold an even run in their low halves and the next in the high.
INLINE code_t paired_nibbles(block_t block, int first, int run, int word) {
    return read_code_words(block, first + (run >> 1) * 8 + word) >> (run & 1) * 4 & 0x0f0f0f0fu;
}

// Their scale (`which` 0) or minimum (1): a half in word 0 times six bits. Those of runs 0 to 3 are the low bits of
// word 1 or 2; those of the rest are a nibble of word 3 under the two bits that this leaves.
INLINE word_t six_bits(block_t block, int run, int which) {
    word_t own = read_word(block, 1 + which);
    word_t four = run < 4 ? own & 0x3f3f3f3fu : (read_word(block, 3) >> 4 * which & 0x0f0f0f0fu) | (own >> 2 & 0x30303030u);
    return four >> 8 * (run & 3) & 255u;
}
INLINE real_t six_bit_factor(block_t block, int run, int which) {
    return to_real(six_bits(block, run, which)) * low_fp16(read_word(block, 0) >> 16 * which);
}
#endif
