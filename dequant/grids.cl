// Pieces for the formats whose codes are points of a grid. GRID holds the points' values, four signed bytes a word and
// POINT_WORDS a point. A reader says which point each of a run's is, and what becomes of a word of it.
INLINE word_t point_index(block_t block, int run, int point);
INLINE word_t to_codes(word_t four, block_t block, int run, int word);

#if VECTORS && X86 && LANES == 16 && N_POINTS <= 1024
// AVX-512 picks 32 shorts out of 64 at once, and a point fits a short: see grids.py.
INLINE vuint look_up_points(vuint index_pairs) {
    const vshort indices = AS(vshort, index_pairs);
    constant vshort *table = (constant vshort *)GRID_SHORTS;
    vshort found[N_POINTS / 64];
    UNROLL for (int i = 0; i < N_POINTS / 64; i++) found[i] = vpermi2w(table[2 * i], indices, table[2 * i + 1]);
    UNROLL for (int bit = 64; bit < N_POINTS; bit *= 2)
        UNROLL for (int i = 0; i < N_POINTS / bit / 2; i++) found[i] = (indices & (short)bit) != (short)0 ? found[2 * i + 1] : found[2 * i];
    return AS(vuint, found[0]);
}

INLINE void sub_block_codes(block_t block, int run, code_t *words) {
    UNROLL for (int point = 0; point < 8 / POINT_WORDS; point += 2) {
        const vuint two = look_up_points(point_index(block, run, point) | point_index(block, run, point + 1) << 16);
        const vuint nibbles[2] = {(two & 0xffffu | two << 12 & 0xffff0000u) & 0x0f0f0f0fu, (two >> 16 | two >> 4 & 0xffff0000u) & 0x0f0f0f0fu};
        UNROLL for (int j = 0; j < 2 * POINT_WORDS; j++) {
            const int word = point * POINT_WORDS + j;
            words[word] = to_codes(look_up(vload4(j % POINT_WORDS, GRID_LEVELS), nibbles[j / POINT_WORDS]), block, run, word);
        }
    }
}
#elif VECTORS
// Each lane loads its own point. Gathers are slower than that on most CPUs, and so is taking indices out of a register,
// which `volatile` prevents.
INLINE void sub_block_codes(block_t block, int run, code_t *words) {
    volatile word_t indices[8 / POINT_WORDS];
    UNROLL for (int point = 0; point < 8 / POINT_WORDS; point++) indices[point] = point_index(block, run, point);
    UNROLL for (int word = 0; word < 8; word += POINT_WORDS) {
        const volatile uint *index = (const volatile uint *)(indices + word / POINT_WORDS);
#if POINT_WORDS == 1
        UNROLL for (int lane = 0; lane < LANES; lane++) words[word][lane] = GRID[index[lane]];
#else
        vlong halves[2];
        UNROLL for (int lane = 0; lane < LANES; lane++)
            halves[lane / 2 % 2][lane / 4 * 2 + lane % 2] = as_long(vload2(index[lane], GRID));
        const vfloat first = AS(vfloat, halves[0]), second = AS(vfloat, halves[1]);
        words[word] = AS(vuint, SHUFFLE_EACH_128(first, second, EVEN_WORDS, 4));
        words[word + 1] = AS(vuint, SHUFFLE_EACH_128(first, second, ODD_WORDS, 4));
#endif
        UNROLL for (int j = word; j < word + POINT_WORDS; j++) words[j] = to_codes(words[j], block, run, j);
    }
}
#else
INLINE word_t four_codes(block_t block, int run, int word) {
    return to_codes(GRID[POINT_WORDS * point_index(block, run, (uint)word / POINT_WORDS) + (uint)word % POINT_WORDS], block, run, word);
}
INLINE code_t codes(block_t block, int run, int word) { return BY_WORDS(four_codes); }
#endif

// Seven signs, and an eighth that makes their number even.
INLINE word_t with_parity(word_t seven) {
#if X86 && VECTORS
    return seven | look_up((uint4)(0x00808000u, 0x80000080u, 0x80000080u, 0x00808000u), seven ^ seven >> 4);
#else
    return seven | (popcount(seven) & 1u) << 7;
#endif
}

// Negates the bytes that this word's half of `eight` signs names.
INLINE word_t with_signs(word_t four, word_t eight, int word) {
#if X86 && VECTORS
    const vchar bits = AS(vchar, (vuint)(0x08040201u << (word & 1) * 4));
    const vchar negative = (vpshufb(AS(vchar, eight), AS(vchar, (IOTA_LANES & 3) * 0x04040404)) & bits) == bits;
    return AS(vuint, (AS(vchar, four) ^ negative) - negative);
#else
    word_t ones = (eight >> (word & 1) * 4 & 15u) * 0x00204081u & 0x01010101u;
    return (four ^ (ones << 8) - ones) + ones;  // none is zero, so nothing carries
#endif
}

// 8 * value + 1 for each byte of -1, 0 or 1, or 8 * value - 1 if `lower`.
INLINE word_t in_eighths(word_t four, word_t lower) {
    return ((four << 3 & 0xf8f8f8f8u ^ 0x80808080u) + 0x01010101u - lower * 0x02020202u) ^ 0x80808080u;
}

INLINE real_t odd_times(word_t number, real_t factor) { return to_real(2u * number + 1u) * factor; }
