// Prefill matmul on XMX. A lane is a row of weights, which is how XMX wants its B operand, so a block goes from memory
// to FP16 in registers and no copy of it is ever stored. A sub-group is GROUPS * LANES rows for TOKENS tokens: 64
// registers of sums, with each A used GROUPS times and each B TOKENS / 8 times.
#define EACH_EIGHT UNROLL for (int m = 0; m < TOKENS / 8; m++)
#define EACH_GROUP UNROLL for (int g = 0; g < GROUPS; g++)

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
    EACH_EIGHT EACH_GROUP sums[m][g] = 0;
    ROLLED for (uint run = 0; run < columns / 32; run++) UNROLL for (uint piece = 2 * run; piece < 2 * run + 2; piece++) {
        int8 b[GROUPS];
        EACH_GROUP b[g] = to_halves(read16(row_start(weights, row + g * LANES, columns), piece));
        EACH_EIGHT {
            a_t a = global_a(x + (piece * TOKENS + 8 * m) * 16);
            EACH_GROUP sums[m][g] = matrix_mad(a, b[g], sums[m][g]);
        }
    }
    EACH_EIGHT UNROLL for (int i = 0; i < 8; i++) {
        int token = first + 8 * m + i;
        if (token >= n_tokens) return;
        global float *result = out + (size_t)token * out_stride + row;
        float factor = ((global const float *)operand)[token];
        EACH_GROUP result[g * LANES] = fma(sums[m][g][i], factor, accumulate ? result[g * LANES] : 0);
    }
}
