// Matmul for a few tokens on a GPU, and for any number where there is no XMX. A lane is a row of weights, so a block
// arrives in whole cache lines, once, and its codes meet the input's in integer dot products. A work-group is LANES
// rows for TOKENS tokens. Its sub-groups take turns at the blocks, since rows alone are too few to fill a GPU.
#define PARTS (32 / VALUES_PER_SCALE)
#define EACH_TOKEN UNROLL for (int t = 0; t < TOKENS; t++)

#if CODE_BITS
INLINE void multiply_part(block_t block, const int run, const int part, global const ActivationBlock *x, float *totals) {
    const float weight_scale = scale(block, run, part);
    uint words[8 / PARTS];
    UNROLL for (int i = 0; i < 8 / PARTS; i++) words[i] = codes(block, run, part * 8 / PARTS + i);
    EACH_TOKEN {
        int sum = 0;
        UNROLL for (int i = 0; i < 8 / PARTS; i++) sum = dot4(sum, words[i], x[t].words[part * 8 / PARTS + i]);
        totals[t] = fma((float)sum, weight_scale * x[t].scale, totals[t]);
#if !SIGNED_CODES
        totals[t] = fma(bias(block, run, part), PARTS == 1 ? x[t].sum : x[t].part_sums[part], totals[t]);
#endif
    }
}
#endif

INLINE void multiply_blocks(global const uchar *rows, int n_runs, global const ActivationBlock *x, float *totals) {
#if CODE_BITS
    NO_UNROLL for (int at = SUB_GROUP; at < n_runs / (BLOCK_SIZE / 32); at += SHARES) {
        RegisterBlock block;
        load_block(rows + (size_t)at * GROUP_BLOCK_BYTES, &block);
        ON_GPU_REPEAT(i, BLOCK_SIZE / VALUES_PER_SCALE, multiply_part(&block, i / PARTS, i % PARTS, x + (at * (BLOCK_SIZE / 32) + i / PARTS) * TOKENS, totals));
    }
#else
    NO_UNROLL for (int at = SUB_GROUP; at < n_runs; at += SHARES) _Pragma("unroll 2") for (int first = 0; first < 32; first += 8) {
        float8 weights = load_values(rows + (size_t)(32 * at + first) * GROUP_BLOCK_BYTES);
        EACH_TOKEN {
            float8 input = vload8(0, x[at * TOKENS + t].words + first);
            UNROLL for (int i = 0; i < 8; i++) totals[t] = fma(weights[i], input[i], totals[t]);
        }
    }
#endif
}

WORK_GROUP_SIZE(SHARES * LANES)
kernel void matmul_dot(PRODUCT_PARAMETERS) {
    local float shares[SHARES][TOKENS][LANES];
    // Work-groups that read the same rows are neighbours, and meet in the cache.
    const int n_tiles = (n_tokens + TOKENS - 1) / TOKENS, first = get_group_id(0) % n_tiles * TOKENS, row = get_group_id(0) / n_tiles * LANES;
    // An idle work-group goes through the barrier too: the CPU's compiler mishandles a return before it.
    const int slab_row = !ROUTED || IS_TOKEN(first) ? SLAB_ROW(row, first) : -1, n_runs = IN_SLAB(slab_row) ? columns / 32 : 0;
    float totals[TOKENS] = {0};
    multiply_blocks(weights + (size_t)((uint)slab_row / LANES) * (columns / BLOCK_SIZE) * GROUP_BLOCK_BYTES, n_runs,
                    (global const ActivationBlock *)operand + (size_t)first * (columns / 32), totals);
    EACH_TOKEN shares[SUB_GROUP][t][LANE] = totals[t];
    BARRIER;
    if (!n_runs || SUB_GROUP >= TOKENS || !IS_TOKEN(first + SUB_GROUP)) return;
    float total = 0;
    UNROLL for (int share = 0; share < SHARES; share++) total += shares[share][SUB_GROUP][LANE];
    put_sum(TARGET(row, slab_row, first), SUB_GROUP, LANE, total);
}
