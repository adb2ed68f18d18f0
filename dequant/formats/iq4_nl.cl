// A half scale, then 16 bytes of nibbles that index IQ4_LEVELS.
INLINE code_t codes(block_t block, int run, int word) { return look_up(as_uint4(IQ4_LEVELS), nibbles(block, 0, word)); }
INLINE real_t scale(block_t block, int run, int part) { return extra_fp16(block); }

#if IN_ROWS
// Each value's nearest level. `sums` gathers the two sums of the fit, in ggml's order.
INLINE uchar8 choose_levels(float8 x, float inverse, float2 *sums) {
    const float16 levels = convert_float16(IQ4_LEVELS);
    float8 taken = levels[0];
    int8 chosen = 0;
    UNROLL for (int level = 1; level < 16; level++) {
        int8 reaches = x * inverse >= 0.5f * (levels[level - 1] + levels[level]);
        chosen = reaches ? level : chosen, taken = reaches ? levels[level] : taken;
    }
    UNROLL for (int i = 0; i < 8; i++) *sums += x[i] * x[i] * taken[i] * (float2)(x[i], taken[i]);
    return convert_uchar8(chosen);
}

// The extreme value takes the lowest level. The scale is then the least-squares fit, weighted by the values' squares.
INLINE void quantize(global uchar *row, int index, const float16 *x) {
    global uchar *block = row + index * BLOCK_BYTES;
    float peak = extreme(x), inverse = fabs(peak) < 1e-15f ? 0 : 1 / (peak / -127);
    float2 sums = 0;
    uchar16 packed = 0;
    if (inverse != 0) {
        packed.lo = choose_levels(x[0].lo, inverse, &sums);
        packed.hi = choose_levels(x[0].hi, inverse, &sums);
        packed.lo |= choose_levels(x[1].lo, inverse, &sums) << (uchar)4;
        packed.hi |= choose_levels(x[1].hi, inverse, &sums) << (uchar)4;
    }
    put_half(block, sums.y > 0 ? sums.x / sums.y : 0);
    vstore16(packed, 0, block + 2);
}
#endif
