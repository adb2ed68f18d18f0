// Codebook lookups for the i-quants (IQ1, IQ2 and IQ3). Their blocks store indices into a fixed table, which ggml calls
// a grid. Each point of a grid is four or eight small integers, which become the codes of neighbouring values.
//
// This file makes the codes of a sub-block of 32 values (see codes.cl) from two functions of the format's reader:
//
//   point_index(block, sub, point)      The grid index of the sub-block's point number `point`.
//   to_codes(four, block, sub, word)    Turns `four` signed bytes of a point into word `word` of the codes.
//
// Constants and tables from grids.py:
//   N_POINTS     The size of the grid.
//   POINT_WORDS  The 32-bit words in a point: 1 or 2.
//   GRID         The points, as signed bytes.
//   GRID_SHORTS  The points again, each packed into 16 bits: a nibble for each of the four bytes of a word.
//   GRID_LEVELS  For each word of a point, the 16 bytes that those nibbles stand for.
// With VECTORS, a call reads LANES weight rows at once, one in each lane.
INLINE word_t point_index(block_t block, int sub, int point);
INLINE word_t to_codes(word_t four, block_t block, int sub, int word);

#if VECTORS && X86 && LANES == 16 && N_POINTS <= 1024
// Looks up the two 16-bit indices in each lane. One AVX-512 instruction picks 32 shorts out of 64, so this searches
// each 64 points of the table, and then lets the higher bits of the indices select among the results.
INLINE vuint look_up_points(vuint index_pairs) {
    const vshort indices = AS(vshort, index_pairs);
    constant vshort *table = (constant vshort *)GRID_SHORTS;
    vshort found[N_POINTS / 64];
    UNROLL
    for (int i = 0; i < N_POINTS / 64; i++) {
        found[i] = vpermi2w(table[2 * i], indices, table[2 * i + 1]);
    }
    UNROLL
    for (int bit = 64; bit < N_POINTS; bit *= 2) {
        UNROLL
        for (int i = 0; i < N_POINTS / bit / 2; i++) {
            found[i] = (indices & (short)bit) != (short)0 ? found[2 * i + 1] : found[2 * i];
        }
    }
    return AS(vuint, found[0]);
}

// Fills `words` with the sub-block's eight words of codes, two points at a time.
INLINE void sub_block_codes(block_t block, int sub, code_t *words) {
    UNROLL
    for (int point = 0; point < 8 / POINT_WORDS; point += 2) {
        const vuint index_pairs = point_index(block, sub, point) | (point_index(block, sub, point + 1) << 16);
        const vuint pair = look_up_points(index_pairs);
        // Give each nibble of the two points a byte of its own.
        vuint level_indices[2];
        level_indices[0] = ((pair & 0xffffu) | ((pair << 12) & 0xffff0000u)) & 0x0f0f0f0fu;
        level_indices[1] = ((pair >> 16) | ((pair >> 4) & 0xffff0000u)) & 0x0f0f0f0fu;
        UNROLL
        for (int j = 0; j < 2 * POINT_WORDS; j++) {
            const int word = point * POINT_WORDS + j;
            const vuint four = look_up(vload4(j % POINT_WORDS, GRID_LEVELS), level_indices[j / POINT_WORDS]);
            words[word] = to_codes(four, block, sub, word);
        }
    }
}
#elif VECTORS
// Loads the point that each lane's index names into POINT_WORDS vectors. The loads are scalar, because gather
// instructions are slower on most CPUs.
INLINE void load_points(const volatile uint *index, code_t *words) {
#if POINT_WORDS == 1
    UNROLL
    for (int lane = 0; lane < LANES; lane++) {
        words[0][lane] = GRID[index[lane]];
    }
#else
    // Each 64-bit point goes where shuffles within 128 bits, the cheap ones, can then part its two words.
    vlong points[2];
    UNROLL
    for (int lane = 0; lane < LANES; lane++) {
        points[lane / 2 % 2][lane / 4 * 2 + lane % 2] = as_long(vload2(index[lane], GRID));
    }
    const vfloat first = AS(vfloat, points[0]);
    const vfloat second = AS(vfloat, points[1]);
    words[0] = AS(vuint, SHUFFLE_EACH_128(first, second, EVEN_WORDS, 4));
    words[1] = AS(vuint, SHUFFLE_EACH_128(first, second, ODD_WORDS, 4));
#endif
}

// Fills `words` with the sub-block's eight words of codes.
INLINE void sub_block_codes(block_t block, int sub, code_t *words) {
    // `volatile` keeps the indices in memory. Loading one from there is faster than extracting it from a register.
    volatile word_t indices[8 / POINT_WORDS];
    UNROLL
    for (int point = 0; point < 8 / POINT_WORDS; point++) {
        indices[point] = point_index(block, sub, point);
    }
    UNROLL
    for (int first = 0; first < 8; first += POINT_WORDS) {
        load_points((const volatile uint *)(indices + first / POINT_WORDS), words + first);
        UNROLL
        for (int word = first; word < first + POINT_WORDS; word++) {
            words[word] = to_codes(words[word], block, sub, word);
        }
    }
}
#else
INLINE word_t four_codes(block_t block, int sub, int word) {
    const word_t index = point_index(block, sub, (uint)word / POINT_WORDS);
    return to_codes(GRID[POINT_WORDS * index + (uint)word % POINT_WORDS], block, sub, word);
}

INLINE code_t codes(block_t block, int sub, int word) {
    return WORD_BY_WORD(four_codes, block, sub, word);
}
#endif

// Adds an eighth sign bit to `seven`, such that an even number of them are set. This is ggml's table ksigns_iq2xs.
INLINE word_t with_parity(word_t seven) {
#if X86 && VECTORS
    const uint4 parity_of_nibble = (uint4)(0x00808000u, 0x80000080u, 0x80000080u, 0x00808000u);
    return seven | look_up(parity_of_nibble, seven ^ (seven >> 4));
#else
    return seven | ((popcount(seven) & 1u) << 7);
#endif
}

// Negates those of `four` bytes whose sign bit is set. An even `word` has the low four `signs`, and an odd one the
// rest.
INLINE word_t with_signs(word_t four, word_t signs, int word) {
#if X86 && VECTORS
    const vchar bit_of_byte = AS(vchar, (vuint)(0x08040201u << ((word & 1) * 4)));
    const vchar signs_in_each_byte = vpshufb(AS(vchar, signs), AS(vchar, (IOTA_LANES & 3) * 0x04040404));
    const vchar negative = (signs_in_each_byte & bit_of_byte) == bit_of_byte;
    return AS(vuint, (AS(vchar, four) ^ negative) - negative);
#else
    const word_t four_signs = (signs >> ((word & 1) * 4)) & 15u;
    const word_t ones = (four_signs * 0x00204081u) & 0x01010101u;
    const word_t masks = (ones << 8) - ones;
    // No byte of a point is zero, so adding one carries nothing into the next.
    return (four ^ masks) + ones;
#endif
}

// IQ1's values are -1, 0 or 1, shifted up by an eighth, or down if `shift_down` is 1. Returns 8 times each of `four`.
INLINE word_t in_eighths(word_t four, word_t shift_down) {
    // With its top bit flipped, no byte borrows from its neighbour.
    const word_t times_eight = ((four << 3) & 0xf8f8f8f8u) ^ 0x80808080u;
    return (times_eight + 0x01010101u - shift_down * 0x02020202u) ^ 0x80808080u;
}

// The i-quants store a sub-block's scale as a small `number` that stands for (2 * number + 1) * factor.
INLINE real_t odd_multiple(word_t number, real_t factor) {
    return to_real(2u * number + 1u) * factor;
}
