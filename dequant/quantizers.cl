// What the `quantize` functions in formats/ share. They write the KV cache, and must round exactly as ggml does.
// `x` is always the 32 values of one block, as two vectors of 16.

// The reciprocal of 0 is 0 here, so that a block of zeros stays finite.
INLINE float reciprocal(float scale) {
    return scale == 0 ? 0 : 1 / scale;
}

INLINE float block_max(const float16 *x) {
    return max16(MAX(x[0], x[1]));
}

INLINE float block_min(const float16 *x) {
    return -max16(-MIN(x[0], x[1]));
}

// Returns the value of largest magnitude, with its sign. If it occurs with both signs, the first one counts.
INLINE float signed_absmax(const float16 *x) {
    const float high = block_max(x);
    const float low = block_min(x);
    if (high != -low) {
        return high > -low ? high : low;
    }
    float first = high;
    UNROLL
    for (int i = 31; i >= 0; i--) {
        const float value = x[i / 16][i % 16];
        first = fabs(value) == high ? value : first;
    }
    return first;
}

// Rounds towards zero, and caps the result at `limit`.
INLINE int16 truncate_to(float16 x, int limit) {
    return min(convert_int16(x), limit);
}

INLINE void store_fp16(global uchar *at, float value) {
    vstore_half_rte(value, 0, (global half *)at);
}

// Stores the low four bits of 32 codes in 16 bytes: `first` in the low nibbles, and `second` in the high ones.
INLINE void store_nibbles(global uchar *at, int16 first, int16 second) {
    vstore16(convert_uchar16((first & 15) | (second << 4)), 0, at);
}

// Stores the fifth bit of code i in bit i of four bytes. `first` holds codes 0 to 15, and `second` the rest.
INLINE void store_fifth_bits(global uchar *at, int16 first, int16 second) {
    const int16 bits = ((first >> 4) | ((second >> 4) << 16)) << IOTA16;
    const int8 eight = bits.lo | bits.hi;
    const int4 four = eight.lo | eight.hi;
    vstore4(as_uchar4(four.x | four.y | four.z | four.w), 0, at);
}
