// Prompt matmul on XMX. A lane is a row of weights, which is how XMX wants its B operand, so a block goes from memory
// to FP16 in registers and no copy of it is ever stored. A sub-group is GROUPS * LANES rows for TOKENS tokens, whose
// sums fill up to half of its 256 registers. A work-group is DOWN of those for each of ABREAST tiles of tokens: they
// share both operands in L1. The operand has HALVES, in tiles of TILE tokens; a piece is 16 columns of one.
#define EACH_GROUP UNROLL for (int g = 0; g < GROUPS; g++)
#define TILES (TOKENS / TILE)
#define PIECE_LINES (TILE / 2)
// The columns of a trip of the main loop, and of a step, whose weights are loaded together and must fit the registers.
#define TRIP MAX(BLOCK_SIZE, 32)
#define TRIP_BYTES (TRIP / BLOCK_SIZE * GROUP_BLOCK_BYTES)
#define STEP_COLUMNS MIN(TRIP, GROUPS > 2 ? 32 : 64)
// Prefetching leads by these columns. That is thousands of cycles, and more would crowd L1.
#define AHEAD 64

typedef struct { Lines lines; int n_pieces, share; } Input;
typedef struct { global const uchar *start; uint group_bytes; } Weights;

// A line holds two tokens' piece, and a 2D load parts them: a tile's even tokens come first, and then its odd ones.
INLINE int token_of(int sum) { return BLOCK_2D ? sum / TILE * TILE + sum % (TILE / 2) * 2 + sum % TILE / (TILE / 2) : sum; }
INLINE int line_of(Input x, int tile, int column) { return (tile * x.n_pieces + (uint)column / 16) * PIECE_LINES; }

// Each of the sub-groups that take the same tokens prefetches a share of them.
INLINE void prefetch_step(Weights weights, Input x, int trip, int at) {
    const int n_lines = STEP_COLUMNS / 16 * PIECE_LINES / DOWN;
    UNROLL for (int tile = 0; tile < TILES; tile++) prefetch_lines(x.lines, line_of(x, tile, trip * TRIP + at) + x.share * n_lines, n_lines);
    if (at % TRIP == 0) EACH_GROUP prefetch_lines(lines_of(weights.start, GROUPS * weights.group_bytes),
                                                  (g * weights.group_bytes + (trip + at / TRIP) * TRIP_BYTES) / LINE, LINES_FOR(TRIP_BYTES));
}

#if CODE_BITS
#define OPEN(start, block, at) open_part(block, (at) / 32, (at) / 16 % 2)
#else
#define OPEN(start, block, at) open_values(start + (at) * GROUP_BLOCK_BYTES)
#endif

// The piece at column `at` of the trip whose weights start at `weights`.
INLINE void multiply_piece(Weights weights, const RegisterBlock *blocks, Input x, int trip, int at, float8 sums[][GROUPS]) {
    xmx_a_t a[TOKENS / 8];
    int8 b[GROUPS];
#if BLOCK_2D
    UNROLL for (int tile = 0; tile < TILES; tile++) load_lines(x.lines, line_of(x, tile, trip * TRIP + at), PIECE_LINES, (ushort *)a + tile * TILE);
    ON_GPU_REPEAT(g, GROUPS, b[g] = OPEN(weights.start + g * weights.group_bytes, blocks + g, at));
    ON_GPU_REPEAT(g, GROUPS, ON_GPU_REPEAT(m, TOKENS / 8, sums[m][g] = matrix_mad(a[m], b[g], sums[m][g])));
#else
    ON_GPU_REPEAT(g, GROUPS, b[g] = OPEN(weights.start + g * weights.group_bytes, blocks + g, at));
    ON_GPU_REPEAT(m, TOKENS / 8,
        a[m] = load_global_a((global const ushort *)(x.lines.start + (uint)line_of(x, m / (TILE / 8), trip * TRIP + at) * LINE) + m % (TILE / 8) * 128);
        EACH_GROUP sums[m][g] = matrix_mad(a[m], b[g], sums[m][g]));
#endif
}

INLINE void multiply_step(Weights weights, Input x, int trip, int at, float8 sums[][GROUPS]) {
    prefetch_step(weights, x, trip, at + AHEAD);
    weights.start += (uint)trip * TRIP_BYTES;
    RegisterBlock blocks[GROUPS];
#if CODE_BITS
    // The compiler drops the loads of the words that this step does not need.
    ON_GPU_REPEAT(g, GROUPS, load_block(weights.start + g * weights.group_bytes, blocks + g));
#endif
    ON_GPU_REPEAT(i, STEP_COLUMNS / 16, multiply_piece(weights, blocks, x, trip, at + 16 * i, sums));
}

// Sums 8 * m onwards. All that they are added to is loaded before the first is stored, so that the loads overlap.
INLINE void put_eight(const float8 *sums, int m, int count, global const float *factors, Target target) {
    float8 values[GROUPS];
    int8 owners;
    UNROLL for (int i = 0; i < 8; i++) {
        const int token = token_of(8 * m + i);
        owners[i] = ROUTED ? target.owners[token] : token < count ? token : -1;
        EACH_GROUP values[g][i] = sums[g][i] * factors[token];
    }
    if (target.affine_stride) EACH_GROUP values[g] = fma(values[g], target.affine[g * LANES], target.affine[target.affine_stride + g * LANES]);
#define EACH_RESULT UNROLL for (int i = 0; i < 8; i++) if (owners[i] >= 0) EACH_GROUP
#define RESULT target.out[(size_t)owners[i] * target.stride + g * LANES]
    if (target.accumulate) {
        float8 before[GROUPS] = {0};
        EACH_RESULT before[g][i] = RESULT;
        EACH_GROUP values[g] += before[g];
    }
    EACH_RESULT RESULT = values[g][i];
}

WORK_GROUP_SIZE(DOWN * ABREAST * LANES)
kernel void matmul_xmx(PRODUCT_PARAMETERS) {
    // Work-groups that read the same rows are neighbours, and meet in L2.
    const int n_across = (n_tokens + ABREAST * TOKENS - 1) / (ABREAST * TOKENS), down = SUB_GROUP % DOWN, abreast = SUB_GROUP / DOWN;
    const int row = (get_group_id(0) / n_across * DOWN + down) * GROUPS * LANES, first = (get_group_id(0) % n_across * ABREAST + abreast) * TOKENS;
    if (row >= TASK_ROWS || first >= n_tokens || !IS_TOKEN(first)) return;
    const int slab_row = SLAB_ROW(row, first);
    if (!IN_SLAB(slab_row)) return;
    const uint group_bytes = columns / TRIP * TRIP_BYTES;
    const Weights own = {weights + (size_t)(slab_row / LANES) * group_bytes, group_bytes};
    global uchar *halves = (global uchar *)operand + HALVES_AT(n_tokens) + (size_t)first * columns * 2;
    const Input x = {{halves, TILES * columns / 16 * PIECE_LINES}, columns / 16, down};

    float8 sums[TOKENS / 8][GROUPS];
    ON_GPU_REPEAT(m, TOKENS / 8, EACH_GROUP sums[m][g] = 0);
    NO_UNROLL for (int trip = 0; trip < columns / TRIP; trip++) ON_GPU_REPEAT(step, TRIP / STEP_COLUMNS, multiply_step(own, x, trip, step * STEP_COLUMNS, sums));
    const Target target = TARGET(row + LANE, slab_row + LANE, first);
    ON_GPU_REPEAT(m, TOKENS / 8, put_eight(sums[m], m, n_tokens - first, (global const float *)operand + first, target));
}
