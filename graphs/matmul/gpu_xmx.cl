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

INLINE void put_token(const float8 *sums, const int i, float factor, Target target, int token) {
    EACH_GROUP put_sum(target, token, g * LANES, sums[g][i] * factor);
}

INLINE void put_eight(const float8 *sums, int first, int count, global const float *factors, Target target) {
    REPEAT(i, 8, if (ROUTED ? target.owners[first + i] >= 0 : first + i < count) put_token(sums, i, factors[first + i], target, first + i));
}

IN_GROUPS(TILES * LANES)
kernel void matmul_xmx(PRODUCT_PARAMETERS) {
    // Neighbours take the same rows for up to ABREAST tiles of tokens, and so share both operands in L1.
    int tile = get_group_id(0) * TILES + SUB_GROUP, row_tiles = TASK_ROWS / (GROUPS * LANES);
    int abreast = min(ABREAST, (n_tokens + TOKENS - 1) / TOKENS);
    int row = tile / abreast % row_tiles * GROUPS * LANES + LANE, first = (tile / abreast / row_tiles * abreast + tile % abreast) * TOKENS;
    if (first >= n_tokens || !IS_TOKEN(first)) return;
    const int slab_row = SLAB_ROW(row, first);
    if (!IN_SLAB(slab_row)) return;
    global const ushort *x = (global const ushort *)(operand + HALVES_AT(n_tokens)) + (size_t)first * columns;

    float8 sums[TOKENS / 8][GROUPS];
    REPEAT(m, TOKENS / 8, EACH_GROUP sums[m][g] = 0);
    ROLLED for (uint run = 0; run < columns / 32; run++) REPEAT(i, 2, multiply_piece(weights, slab_row, columns, 2 * run + i, x, sums));
    const Target target = TARGET(row, slab_row, first);
    REPEAT(m, TOKENS / 8, put_eight(sums[m], 8 * m, n_tokens - first, (global const float *)operand + first, target));
}
