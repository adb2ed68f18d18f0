// Pieces for the formats whose codes are points of a grid. GRID holds the points' values, four signed bytes a word.
#if VECTORS
// Inlined for each word of a block, this would take the compiler seconds.
OUTLINE field_t grid_word(field_t index) {
    field_t words;
    UNROLL for (int lane = 0; lane < LANES; lane++) words[lane] = GRID[index[lane]];
    return words;
}
#else
INLINE field_t grid_word(field_t index) { return GRID[index]; }
#endif

// A point of eight values fills two words of a run.
INLINE field_t half_of_point(field_t index, int word) { return grid_word(2u * index + (uint)(word & 1)); }

// Seven signs, and an eighth that makes their number even.
INLINE field_t with_parity(field_t seven) { return seven | (popcount(seven) & 1u) << 7; }

// Negates the bytes that this word's half of `eight` signs names. None is zero, so nothing carries.
INLINE field_t with_signs(field_t four, field_t eight, int word) {
    field_t ones = (eight >> (word & 1) * 4 & 15u) * 0x00204081u & 0x01010101u;
    return (four ^ (ones << 8) - ones) + ones;
}

// 8 * value + 1 for each byte of -1, 0 or 1, or 8 * value - 1 if `lower`.
INLINE field_t in_eighths(field_t four, field_t lower) {
    return ((four << 3 & 0xf8f8f8f8u ^ 0x80808080u) + 0x01010101u - lower * 0x02020202u) ^ 0x80808080u;
}

INLINE real_t odd_times(field_t number, real_t factor) { return to_real(2u * number + 1u) * factor; }
