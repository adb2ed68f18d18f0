// Evenly spaced levels around zero, with no scale of their own: a cache page has a step for each row and a centre for
// each channel. Even levels multiply as integers with no table, and with the best step for each row they are as true
// as Lloyd-Max levels. Four bits lie as in Q4_0. Of three, code 4 * w + b has its low two in byte b of word w % 2, from
// bit w & 6 on, and its third in bit 8 * b + w of the last word.
//
// kv2 has three-bit codes too, but is a trellis code: word 0 is a ring of bits in the last word's order, and three
// neighbours in it make a code's low two bits. The writer looks for the best ring, which errs a fifth less than any four
// fixed levels can.
#define TRELLIS (BLOCK_BYTES == 8)
INLINE word_t first_bits(word_t ring) { return rotate(ring, (word_t)1); }
INLINE word_t second_bits(word_t ring) { return ring ^ rotate(ring, (word_t)1) ^ rotate(ring, (word_t)2); }

INLINE code_t codes(block_t block, int sub, int word) {
#if CODE_BITS == 4
    return nibbles(block, 0, word);
#else
#if TRELLIS
    const word_t first = first_bits(read_word(block, 0)), second = second_bits(read_word(block, 0));
    const word_t even = first & 0x55555555u | second << 1 & 0xaaaaaaaau, odd = first >> 1 & 0x55555555u | second & 0xaaaaaaaau;
#else
    const word_t even = read_word(block, 0), odd = read_word(block, 1);
#endif
#if IN_ROWS
    const code_t pairs = (uint2)(even, odd).xyxy;
#else
    const code_t pairs = word & 1 ? odd : even;
#endif
    const code_t low = pairs >> (word_number(word) & 6u) & 0x03030303u;
    return low | ((code_t)read_word(block, BLOCK_BYTES / 4 - 1) >> word_number(word) << 2 & 0x04040404u);
#endif
}
INLINE real_t scale(block_t block, int sub, int part) { return 1; }
INLINE real_t bias(block_t block, int sub, int part) { return -0.5f * TWICE_ZERO_POINT; }

#if IN_ROWS
#define NORMAL_STEP (CODE_BITS == 4 ? 0.335f : TRELLIS ? 0.49f : 0.586f)  // the best for a unit normal
#define TRIED_STEPS 16
#define OFF_CENTRE(load, i) (alone ? -load(i, values) : load(i, values) - load(i, centre))

INLINE void put_codes(global uchar *block, float16 first, float16 second, uint ring) {
    const uint8 words = (uint8)(as_uint4(convert_uchar16(first + 0.5f * TWICE_ZERO_POINT)), as_uint4(convert_uchar16(second + 0.5f * TWICE_ZERO_POINT)));
    if (CODE_BITS == 4) return vstore4(words.lo | words.hi << 4, 0, (global uint *)block);
    const uint8 number = (uint8)(0, 1, 2, 3, 4, 5, 6, 7), low = (words & 0x03030303u) << (number & 6u), high = (words >> 2 & 0x01010101u) << number;
    if (TRELLIS) *(global uint *)block = ring;
    else vstore2(low.s01 | low.s23 | low.s45 | low.s67, 0, (global uint *)block);
    ((global uint *)block)[BLOCK_BYTES / 4 - 1] = high.s0 | high.s1 | high.s2 | high.s3 | high.s4 | high.s5 | high.s6 | high.s7;
}

#if TRELLIS
// Viterbi's search. A state is the latest two bits, and lane s starts from state s, at which the ring must close.
INLINE uint best_ring(global const half *values, global const half *centre, bool alone, float inverse) {
    const int4 lanes = (int4)(0, 1, 2, 3);
    float4 errors[4];
    uint4 rings[4];
    UNROLL for (int state = 0; state < 4; state++) errors[state] = lanes == state ? 0 : INFINITY, rings[state] = 0;
    NO_UNROLL for (int n = 0; n < 32; n++) {
        // Each two low bits leave two levels, which lie 2 to either side of a middle.
        const float4 off = fabs(OFF_CENTRE(vload_half, n % 8 * 4 + n / 8) * inverse - (float4)(-1.5f, -0.5f, 0.5f, 1.5f)) - 2, squares = off * off;
        float4 next_errors[4];
        uint4 next_rings[4];
        UNROLL for (int state = 0; state < 4; state++) {
            const int before = state >> 1, low = before | (before ^ state & 1) << 1;
            const float4 after_zero = errors[before] + squares[low], after_one = errors[before + 2] + squares[low ^ 2];
            next_errors[state] = after_one < after_zero ? after_one : after_zero;
            next_rings[state] = (after_one < after_zero ? rings[before + 2] : rings[before]) >> 1 | (uint)state << 31;
        }
        UNROLL for (int state = 0; state < 4; state++) errors[state] = next_errors[state], rings[state] = next_rings[state];
    }
    float least = INFINITY;
    uint ring = 0;
    UNROLL for (int state = 0; state < 4; state++) if (errors[state][state] < least) least = errors[state][state], ring = rings[state][state];
    return ring;
}

INLINE float16 levels_on_ring(float16 x, uint ring, int part) {
    const uint16 n = as_uint16(IOTA16 % 4 * 8 + IOTA16 / 4 + 4 * part);
    const float16 middle = convert_float16((uint16)first_bits(ring) >> n & 1u | ((uint16)second_bits(ring) >> n & 1u) << 1) - 1.5f;
    return middle + (x > middle ? (float16)2 : (float16)-2);
}

// Returns the product of the row and its levels. Trying other steps would gain 2%, for a search each.
INLINE float write_levels(global uchar *row, global const half *values, global const half *centre, bool alone, const int count, float step) {
    const float inverse = reciprocal(step);
    float16 products = 0;
    NO_UNROLL for (int i = 0; i < count / 32; i++) {
        const uint ring = best_ring(values + 32 * i, centre + 32 * i, alone, inverse);
        float16 levels[2];
        UNROLL for (int part = 0; part < 2; part++) {
            const float16 x = OFF_CENTRE(vload_half16, 2 * i + part);
            levels[part] = levels_on_ring(x * inverse, ring, part), products = fma(x, levels[part], products);
        }
        put_codes(row + i * BLOCK_BYTES, levels[0], levels[1], ring);
    }
    return sum16(products);
}
#else
INLINE float16 nearest_levels(float16 x, float inverse) {
    const float16 top = 0.5f * TWICE_ZERO_POINT, above = MAX(x * inverse, -top);
    return MIN(above, top) - 0.5f + ROUNDING_MAGIC - ROUNDING_MAGIC + 0.5f;
}

// Returns the product of the row and its levels, for that step near `step` with which they point most nearly its way.
INLINE float write_levels(global uchar *row, global const half *values, global const half *centre, bool alone, const int count, float step) {
    float best_fit = -1, best_inverse = 0, best_product = 0;
    NO_UNROLL for (int trial = 0; trial < TRIED_STEPS; trial++) {
        const float inverse = reciprocal(step * (0.8f + 0.025f * trial));
        float16 products = 0, energy = 0;
        NO_UNROLL for (int i = 0; i < count / 16; i++) {
            const float16 x = OFF_CENTRE(vload_half16, i), levels = nearest_levels(x, inverse);
            products = fma(x, levels, products), energy = fma(levels, levels, energy);
        }
        const float product = sum16(products), fit = product * product / sum16(energy);
        if (fit > best_fit) best_fit = fit, best_inverse = inverse, best_product = product;
    }
    NO_UNROLL for (int i = 0; i < count / 32; i++)
        put_codes(row + i * BLOCK_BYTES, nearest_levels(OFF_CENTRE(vload_half16, 2 * i), best_inverse),
                  nearest_levels(OFF_CENTRE(vload_half16, 2 * i + 1), best_inverse), 0);
    return best_product;
}
#endif

// Writes the codes of `values - centre`. The step that it returns keeps the row's product with itself: least squares
// would shrink the score of the very key that a query looks for.
// A row that is nearer to zero than to the centre goes without it, and a negative step says so. Heads park their
// attention on such rows, whose V is almost nothing, and would get the centre's rounding error in its place.
INLINE float write_centred(global uchar *row, global const half *values, global const half *centre, const int count) {
    float16 nearness = 0, squares = 0;
    NO_UNROLL for (int i = 0; i < count / 16; i++) nearness = fma(2 * vload_half16(i, values) - vload_half16(i, centre), vload_half16(i, centre), nearness);
    const bool alone = sum16(nearness) < 0;
    NO_UNROLL for (int i = 0; i < count / 16; i++) squares = fma(OFF_CENTRE(vload_half16, i), OFF_CENTRE(vload_half16, i), squares);
    const float length = sum16(squares), product = write_levels(row, values, centre, alone, count, sqrt(length / count) * NORMAL_STEP);
    return copysign(length * reciprocal(product), alone ? -1.0f : 1.0f);
}
#endif
