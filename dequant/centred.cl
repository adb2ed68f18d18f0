// Evenly spaced levels around zero, with no scale of their own: a cache page has a step for each row and a centre for
// each channel. Even levels multiply as integers with no table, and with the best step for each row they are as true
// as Lloyd-Max levels. Four bits lie as in Q4_0. Otherwise code 4 * w + b has its low two bits in byte b of word w % 2,
// from bit w & 6 on, and its third in bit w of byte b of word 2.
INLINE code_t codes(block_t block, int run, int word) {
#if CODE_BITS == 4
    return nibbles(block, 0, word);
#else
#if IN_ROWS
    const code_t pairs = as_uint2(vload8(0, block)).xyxy;
#else
    const code_t pairs = field(block, word & 1);
#endif
    const code_t low = pairs >> (word_number(word) & 6u) & 0x03030303u;
    return CODE_BITS == 2 ? low : low | ((code_t)field(block, CODE_BITS - 1) >> word_number(word) << 2 & 0x04040404u);
#endif
}
INLINE real_t scale(block_t block, int run, int part) { return 1; }
INLINE real_t bias(block_t block, int run, int part) { return -0.5f * TWICE_MIDDLE; }

#if IN_ROWS
#define NORMAL_STEP (CODE_BITS == 4 ? 0.335f : CODE_BITS == 3 ? 0.586f : 0.996f)  // the best for a unit normal
#define TRIED_STEPS 16

INLINE float16 nearest_levels(float16 x, float inverse) {
    const float16 top = 0.5f * TWICE_MIDDLE, above = LARGER(x * inverse, -top);
    return SMALLER(above, top) - 0.5f + ROUNDER - ROUNDER + 0.5f;
}

INLINE void put_codes(global uchar *block, float16 first, float16 second) {
    const uint8 words = (uint8)(as_uint4(convert_uchar16(first + 0.5f * TWICE_MIDDLE)), as_uint4(convert_uchar16(second + 0.5f * TWICE_MIDDLE)));
    if (CODE_BITS == 4) return vstore4(words.lo | words.hi << 4, 0, (global uint *)block);
    const uint8 number = (uint8)(0, 1, 2, 3, 4, 5, 6, 7), low = (words & 0x03030303u) << (number & 6u), high = (words >> 2 & 0x01010101u) << number;
    vstore2(low.s01 | low.s23 | low.s45 | low.s67, 0, (global uint *)block);
    if (CODE_BITS == 3) ((global uint *)block)[2] = high.s0 | high.s1 | high.s2 | high.s3 | high.s4 | high.s5 | high.s6 | high.s7;
}

// Writes the codes that point most nearly the way of `values - centre`. The step that it returns keeps the row's
// product with itself: least squares would shrink the score of the very key that a query looks for.
// A row that is nearer to zero than to the centre goes without it, and a negative step says so. Heads park their
// attention on such rows, whose V is almost nothing, and would get the centre's rounding error in its place.
INLINE float write_centred(global uchar *row, global const half *values, global const half *centre, const int count) {
    float16 nearness = 0, squares = 0;
    ROLLED for (int i = 0; i < count / 16; i++) nearness = fma(2 * vload_half16(i, values) - vload_half16(i, centre), vload_half16(i, centre), nearness);
    const bool alone = sum16(nearness) < 0;
#define OFF_CENTRE(i) (alone ? -vload_half16(i, values) : vload_half16(i, values) - vload_half16(i, centre))
    ROLLED for (int i = 0; i < count / 16; i++) squares = fma(OFF_CENTRE(i), OFF_CENTRE(i), squares);
    const float length = sum16(squares), usual = sqrt(length / count) * NORMAL_STEP;
    float best_fit = -1, best_inverse = 0, best_product = 0;
    ROLLED for (int trial = 0; trial < TRIED_STEPS; trial++) {
        const float inverse = reciprocal(usual * (0.8f + 0.025f * trial));
        float16 products = 0, energy = 0;
        ROLLED for (int i = 0; i < count / 16; i++) {
            const float16 x = OFF_CENTRE(i), levels = nearest_levels(x, inverse);
            products = fma(x, levels, products), energy = fma(levels, levels, energy);
        }
        const float product = sum16(products), fit = product * product / sum16(energy);
        if (fit > best_fit) best_fit = fit, best_inverse = inverse, best_product = product;
    }
    ROLLED for (int i = 0; i < count / 32; i++)
        put_codes(row + i * BLOCK_BYTES, nearest_levels(OFF_CENTRE(2 * i), best_inverse), nearest_levels(OFF_CENTRE(2 * i + 1), best_inverse));
    return copysign(length * reciprocal(best_product), alone ? -1.0f : 1.0f);
}
#endif
