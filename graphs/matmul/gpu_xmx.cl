// Prefill matmul on XMX. A lane is a row of weights, which is how XMX wants its B operand, so a block goes from memory
// to FP16 in registers and no copy of it is ever stored. A sub-group is GROUPS * LANES rows for TOKENS tokens: 128 of
// 256 registers hold sums. Fewer tokens would leave XMX waiting for the dequantization.
#define EACH_GROUP UNROLL for (int g = 0; g < GROUPS; g++)

INLINE void multiply_eight(global const ushort *x, const int8 *b, float8 *sums) {
    a_t a = global_a(x);
    EACH_GROUP sums[g] = matrix_mad(a, b[g], sums[g]);
}

INLINE void multiply_piece(global const uchar *weights, int row, int columns, uint piece, global const ushort *x, float8 sums[][GROUPS]) {
    int8 b[GROUPS];
    EACH_GROUP b[g] = to_halves(read16(row_start(weights, row + g * LANES, columns), piece));
    REPEAT(m, TOKENS / 8, multiply_eight(x + (piece * TOKENS + 8 * m) * 16, b, sums[m]));
}

INLINE void put_token(const float8 *sums, const int i, float factor, global float *result, int accumulate) {
    EACH_GROUP result[g * LANES] = fma(sums[g][i], factor, accumulate ? result[g * LANES] : 0);
}

INLINE void put_eight(const float8 *sums, int count, global const float *factors, global float *out, int out_stride, int accumulate) {
    REPEAT(i, 8, if (i < count) put_token(sums, i, factors[i], out + i * out_stride, accumulate));
}

IN_GROUPS(TILES * LANES)
kernel void matmul_xmx(global const uchar *weights, int n_rows, int columns, global const uchar *operand, int n_tokens,
                       global float *out, int out_stride, int accumulate) {
    // Neighbours take the same rows for up to ABREAST tiles of tokens, and so share both operands in L1.
    int tile = get_group_id(0) * TILES + SUB_GROUP, row_tiles = n_rows / (GROUPS * LANES);
    int abreast = min(ABREAST, (n_tokens + TOKENS - 1) / TOKENS);
    int row = tile / abreast % row_tiles * GROUPS * LANES + LANE, first = (tile / abreast / row_tiles * abreast + tile % abreast) * TOKENS;
    if (first >= n_tokens) return;
    global const ushort *x = (global const ushort *)(operand + HALVES_AT(n_tokens)) + (size_t)first * columns;

    float8 sums[TOKENS / 8][GROUPS];
    REPEAT(m, TOKENS / 8, EACH_GROUP sums[m][g] = 0);
    ROLLED for (uint run = 0; run < columns / 32; run++) REPEAT(i, 2, multiply_piece(weights, row, columns, 2 * run + i, x, sums));
    global const float *factors = (global const float *)operand + first;
    out += (size_t)first * out_stride + row;
    REPEAT(m, TOKENS / 8, put_eight(sums[m], n_tokens - first - 8 * m, factors + 8 * m, out + 8 * m * out_stride, out_stride, accumulate));
}
