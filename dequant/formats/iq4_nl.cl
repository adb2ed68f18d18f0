// A half scale, then 16 bytes of nibbles that index LEVELS.
#define LEVELS ((char16)(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
INLINE code_t codes(block_t block, int run, int word) { return look_up(as_uint4(LEVELS), nibbles(block, 0, word)); }
INLINE real_t scale(block_t block, int run, int part) { return head_half(block); }

#if IN_ROWS
// Each value takes its nearest level, with the extreme one at the lowest. The scale is then the least-squares fit,
// weighted by the values' squares, summed in ggml's order.
INLINE void write_piece(global uchar *row, int index, const float16 *x) {
    global uchar *block = row + index * BLOCK_BYTES;
    float peak = extreme(x), inverse = fabs(peak) < 1e-15f ? 0 : 1 / (peak / -127), products = 0, squares = 0;
    const float16 levels = convert_float16(LEVELS);
    int16 chosen[2] = {0};
    if (inverse != 0) {
        UNROLL for (int i = 0; i < 2; i++) {
            float16 taken = levels[0];
            UNROLL for (int level = 1; level < 16; level++) {
                int16 reaches = x[i] * inverse >= 0.5f * (levels[level - 1] + levels[level]);
                chosen[i] -= reaches, taken = reaches ? levels[level] : taken;
            }
            float16 weighted = x[i] * x[i] * taken;
            UNROLL for (int j = 0; j < 16; j++) products += weighted[j] * x[i][j], squares += weighted[j] * taken[j];
        }
    }
    put_half(block, squares > 0 ? products / squares : 0);
    put_nibbles(block + 2, chosen[0], chosen[1]);
}
#endif
