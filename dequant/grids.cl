// Pieces for the formats whose codes are points of a grid. GRID holds the points' values, four signed bytes a word and
// POINT_WORDS a point. A reader says which point each of a run's is, and what becomes of a word of it.
INLINE field_t point_index(block_t block, int run, int point);
INLINE field_t to_codes(field_t four, block_t block, int run, int word);

#if VECTORS
// Each lane loads its own point. Gathers are slower than that on most CPUs, and so is taking indices out of a register,
// which `volatile` prevents.
INLINE void run_codes(block_t block, int run, code_t *words) {
    volatile field_t indices[8 / POINT_WORDS];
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
        words[word] = AS(vuint, IN_EACH_PART(first, second, EVEN_WORDS, 4));
        words[word + 1] = AS(vuint, IN_EACH_PART(first, second, ODD_WORDS, 4));
#endif
        UNROLL for (int j = word; j < word + POINT_WORDS; j++) words[j] = to_codes(words[j], block, run, j);
    }
}
#else
INLINE field_t four_codes(block_t block, int run, int word) {
    return to_codes(GRID[POINT_WORDS * point_index(block, run, (uint)word / POINT_WORDS) + (uint)word % POINT_WORDS], block, run, word);
}
INLINE code_t codes(block_t block, int run, int word) { return BY_WORDS(four_codes); }
#endif

// Seven signs, and an eighth that makes their number even.
INLINE field_t with_parity(field_t seven) {
#if X86 && VECTORS
    return seven | look_up((uint4)(0x00808000u, 0x80000080u, 0x80000080u, 0x00808000u), seven ^ seven >> 4);
#else
    return seven | (popcount(seven) & 1u) << 7;
#endif
}

// Negates the bytes that this word's half of `eight` signs names.
INLINE field_t with_signs(field_t four, field_t eight, int word) {
#if X86 && VECTORS
    const vchar bits = AS(vchar, (vuint)(0x08040201u << (word & 1) * 4));
    const vchar negative = (vpshufb(AS(vchar, eight), AS(vchar, (COUNT_LANES & 3) * 0x04040404)) & bits) == bits;
    return AS(vuint, (AS(vchar, four) ^ negative) - negative);
#else
    field_t ones = (eight >> (word & 1) * 4 & 15u) * 0x00204081u & 0x01010101u;
    return (four ^ (ones << 8) - ones) + ones;  // none is zero, so nothing carries
#endif
}

// 8 * value + 1 for each byte of -1, 0 or 1, or 8 * value - 1 if `lower`.
INLINE field_t in_eighths(field_t four, field_t lower) {
    return ((four << 3 & 0xf8f8f8f8u ^ 0x80808080u) + 0x01010101u - lower * 0x02020202u) ^ 0x80808080u;
}

INLINE real_t odd_times(field_t number, real_t factor) { return to_real(2u * number + 1u) * factor; }
