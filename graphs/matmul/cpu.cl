// Matmul for CPUs, for every weight format. Weight rows lie across the lanes and inputs are broadcast, so there is no
// horizontal sum. A task is a tile of GROUPS * LANES rows, for all tokens, or for all that chose one expert.
// One token streams the weights straight from memory. More tokens open a slab of the tile into L1 once, and run over
// it TOKENS at a time: GROUPS * TOKENS accumulators, which is what AVX2's 16 registers leave room for.
#define PARTS (32 / SCALE_RUN)
#define RUNS_IN_BLOCK (CODE_BITS ? BLOCK / 32 : 1)
#define BLOCKS_IN_RUN (CODE_BITS ? 1 : 32)
// A byte product takes unsigned weights, so signed codes get LIFT added and a bias that takes it off again.
#define LIFT (1 << CODE_BITS >> 1)
#define BIASED (OPERAND == BYTES)
#define SLAB_BYTES 20480
#define TOKEN_BLOCK 512
#define PREFETCH_BYTES 6144  // past the next block, whose scales may lie at its end

#if OPERAND == FLOATS
typedef struct { vfloat words[WORDS]; } Opened;
#else
typedef struct { vint words[WORDS]; vfloat scale[PARTS], bias[PARTS]; } Opened;
#endif
#define SLAB_RUNS (int)(SLAB_BYTES / (GROUPS * sizeof(Opened)))

INLINE void open_run(block_t block, int run, Opened *opened) {
#if OPERAND == FLOATS
    UNROLL for (int j = 0; j < WORDS; j++) opened->words[j] = value(next_block(block, j));
#else
    code_t words[8];
    run_codes(block, run, words);
    UNROLL for (int j = 0; j < 8; j++) {
        const code_t four = words[j];
#if OPERAND == SHORTS
        opened->words[2 * j] = AS(vint, AS(vshort, four) << (short)8 >> (short)8);
        opened->words[2 * j + 1] = AS(vint, AS(vshort, four) >> (short)8);
#else
        opened->words[j] = AS(vint, AS(vchar, four) + (char)(SIGNED_CODES ? LIFT : 0));
#endif
    }
    UNROLL for (int part = 0; part < PARTS; part++) {
        opened->scale[part] = scale(block, run, part);
#if SIGNED_CODES
        opened->bias[part] = -LIFT * opened->scale[part];
#else
        opened->bias[part] = bias(block, run, part);
#endif
    }
#endif
}

#define EACH_SUM UNROLL for (int t = 0; t < n_tokens; t++) UNROLL for (int g = 0; g < n_groups; g++)

// Unrolled, a tile's sums are regrouped by the compiler into chains that spill AVX2's registers, at half the speed.
#define EACH_WORD(first, end, statement)                                       \
    if (n_tokens == 1) UNROLL for (int j = first; j < end; j++) EACH_SUM statement; \
    else ROLLED for (long j = first; j < end; j++) EACH_SUM statement

// Adds one run's products to `totals`. The two counts are constants at each call.
INLINE void multiply_run(const int n_tokens, const int n_groups, const Opened *w, global const Run *x,
                         vfloat totals[][GROUPS]) {
#if OPERAND == FLOATS
    if (n_tokens == 1) {  // four chains, since one would wait on each FMA
        vfloat chains[4] = {totals[0][0], 0, 0, 0};
        UNROLL for (int j = 0; j < WORDS; j++) chains[j % 4] = fma(w->words[j], (vfloat)x->words[j], chains[j % 4]);
        totals[0][0] = (chains[0] + chains[1]) + (chains[2] + chains[3]);
        return;
    }
    UNROLL for (int j = 0; j < WORDS; j++) EACH_SUM totals[t][g] = fma(w[g].words[j], (vfloat)x[t].words[j], totals[t][g]);
#else
    UNROLL for (int part = 0; part < PARTS; part++) {
        const int first = part * WORDS / PARTS, end = first + WORDS / PARTS;
        vint sums[TOKENS][GROUPS];
        EACH_SUM sums[t][g] = 0;
#if OPERAND == SHORTS
        EACH_WORD(first, end, sums[t][g] = dot_shorts(sums[t][g], w[g].words[j], (vint)x[t].words[j]));
#elif AVX2
        // As many words as can be summed in shorts: 16 products of a 4-bit code and 127 stay below 2^15.
        const int span = SMALLER(128 >> CODE_BITS, WORDS / PARTS);
        UNROLL for (int at = first; at < end; at += span) {
            vshort pairs[TOKENS][GROUPS];
            EACH_SUM pairs[t][g] = multiply_byte_pairs(w[g].words[at], (vint)x[t].words[at]);
            EACH_WORD(at + 1, at + span, pairs[t][g] += multiply_byte_pairs(w[g].words[j], (vint)x[t].words[j]));
            EACH_SUM sums[t][g] += widen_byte_pairs(pairs[t][g]);
        }
#else
        UNROLL for (int j = first; j < end; j++) EACH_SUM sums[t][g] = dot_bytes(sums[t][g], w[g].words[j], (vint)x[t].words[j]);
#endif
        EACH_SUM {
            totals[t][g] = fma(TO_FLOATS(sums[t][g]), w[g].scale[part] * x[t].scale, totals[t][g]);
            if (BIASED) totals[t][g] = fma(w[g].bias[part], (vfloat)(PARTS == 1 ? x[t].sum : x[t].part_sums[part]), totals[t][g]);
        }
    }
#endif
}

// A run's share of prefetches goes with each turn of a rolled loop. A whole K-quant block's at once overfill the queue
// of cache misses, and halve the speed.
INLINE void multiply_one_token(block_t block, int n_runs, global const Run *x, int x_step, Target target) {
    const int share = BLOCKS_IN_RUN * LANE_BLOCK_BYTES / RUNS_IN_BLOCK;
    ROLLED for (int group = 0; group < GROUPS; group++) {
        vfloat total[1][GROUPS] = {0};
        ROLLED for (int at = 0; at < n_runs; at += RUNS_IN_BLOCK, block = next_block(block, BLOCKS_IN_RUN))
            ROLLED for (int run = 0; run < RUNS_IN_BLOCK; run++) {
                UNROLL for (int line = 0; line < share; line += 64) PREFETCH(block + PREFETCH_BYTES + run * share + line);
                Opened opened;
                open_run(block, run, &opened);
                multiply_run(1, 1, &opened, x + (at + run) * x_step, total);
            }
        put(target, 0, group, total[0][0]);
    }
}

INLINE void multiply_tokens(block_t tile, int n_runs, global const Run *x, int n_tokens, Target target) {
    Opened slab[SLAB_RUNS][GROUPS];
    vfloat kept[TOKEN_BLOCK][GROUPS];
    int group_blocks = n_runs * BLOCKS_IN_RUN / RUNS_IN_BLOCK;
    ROLLED for (int first = 0; first < n_runs; first += SLAB_RUNS) {
        int count = min(SLAB_RUNS, n_runs - first);
        ROLLED for (int group = 0; group < GROUPS; group++)
            ROLLED for (uint at = first; at < first + count; at++) {
                block_t block = next_block(tile, group * group_blocks + at / RUNS_IN_BLOCK * BLOCKS_IN_RUN);
                open_run(block, at % RUNS_IN_BLOCK, &slab[at - first][group]);
            }
        ROLLED for (int token = 0; token < n_tokens; token += TOKENS) {
            const int n_groups = GROUPS;
            global const Run *runs = x + (size_t)token * n_runs + first * TOKENS;
            vfloat totals[TOKENS][GROUPS];
            UNROLL for (int t = 0; t < TOKENS; t++) UNROLL for (int g = 0; g < GROUPS; g++) totals[t][g] = first ? kept[token + t][g] : 0;
            ROLLED for (int at = 0; at < count; at++) multiply_run(TOKENS, GROUPS, slab[at], runs + at * TOKENS, totals);
            UNROLL for (int t = 0; t < TOKENS; t++) UNROLL for (int g = 0; g < GROUPS; g++) kept[token + t][g] = totals[t][g];
        }
    }
    ROLLED for (int token = 0; token < n_tokens; token++)
        UNROLL for (int g = 0; g < GROUPS; g++) put(target, token, g, kept[token][g]);
}

TASK void matmul(int task, PRODUCT_PARAMETERS, int tile, int is_padded, global const int *real_count) {
    n_tokens = is_padded ? *real_count : n_tokens;
    const int n_runs = columns / 32, row_tiles = TASK_ROWS / (GROUPS * LANES), row = task % row_tiles * GROUPS * LANES;
    const int start = ROUTED ? spans[task / row_tiles * 2] : 0, count = ROUTED ? spans[task / row_tiles * 2 + 1] : n_tokens;
    if (!count) return;
    const int slab_row = SLAB_ROW(row, start);
    if (!IN_SLAB(slab_row)) return;
    block_t rows = weights + (size_t)(slab_row / LANES) * (columns / BLOCK) * LANE_BLOCK_BYTES;
    global const Run *x = (global const Run *)operand + (size_t)start * n_runs;
    if (count == 1) return multiply_one_token(rows, n_runs, x, tile, TARGET(row, slab_row, start));
    ROLLED for (int first = 0; first < count; first += TOKEN_BLOCK)
        multiply_tokens(rows, n_runs, x + (size_t)first * n_runs, min(TOKEN_BLOCK, count - first), TARGET(row, slab_row, start + first));
}
