// Matmul for CPUs. Weight rows lie across the lanes and inputs are broadcast, so there is no horizontal sum. A task is a
// tile of GROUPS * LANES rows, for all tokens, or for all that chose one expert.
// A few tokens stream the weights straight from memory, so that arithmetic and loads overlap. More tokens open a slab
// of the tile into L1 once, and run over it TOKENS at a time: GROUPS * TOKENS accumulators, which is what AVX2's 16
// registers leave room for. Both ways give the same bits. The products are in cpu_runs.cl or cpu_q4_k.cl.
#define STREAMED_TOKENS 8
#define TOKEN_BLOCK 512
#define PREFETCH_BYTES 6144  // past the next block, whose scales may lie at its end
#define RUN_BYTES (BLOCKS_IN_RUN * GROUP_BLOCK_BYTES / RUNS_IN_BLOCK)

// A run's share of prefetches goes with each turn of a rolled loop. A whole K-quant block's at once overfill the queue
// of cache misses, and halve the speed.
INLINE void prefetch_run(block_t block, int run) {
    UNROLL for (int line = 0; line < RUN_BYTES; line += 64) PREFETCH(block + run * RUN_BYTES + line);
}

INLINE void stream_tokens(const int n_tokens, int n_real, block_t block, int n_runs, global const ActivationBlock *x, int x_step, Target target) {
    NO_UNROLL for (int group = 0; group < GROUPS; group++) {
        Stream stream = {0};
        NO_UNROLL for (int at = 0; at < n_runs; at += RUNS_IN_BLOCK, block = next_block(block, BLOCKS_IN_RUN))
            NO_UNROLL for (int run = 0; run < RUNS_IN_BLOCK; run++) {
                prefetch_run(block + PREFETCH_BYTES, run);
                stream_run(n_tokens, block, run, x + (at + run) * x_step, &stream);
            }
        UNROLL for (int t = 0; t < n_tokens; t++) if (t < n_real) put(target, t, group, stream.totals[t][0]);
    }
}

INLINE void multiply_tokens(block_t tile, int n_runs, global const ActivationBlock *x, int n_tokens, Target target) {
    Opened slab[SLAB_RUNS][GROUPS];
    vfloat kept[TOKEN_BLOCK][GROUPS];
    int group_blocks = n_runs * BLOCKS_IN_RUN / RUNS_IN_BLOCK;
    NO_UNROLL for (int token = 0; token < ROUND_UP(n_tokens, TOKENS); token++) UNROLL for (int g = 0; g < GROUPS; g++) kept[token][g] = 0;
    NO_UNROLL for (int first = 0; first < n_runs; first += SLAB_RUNS) {
        int count = min(SLAB_RUNS, n_runs - first);
        NO_UNROLL for (int group = 0; group < GROUPS; group++)
            NO_UNROLL for (uint at = first; at < first + count; at++) {
                block_t block = next_block(tile, group * group_blocks + at / RUNS_IN_BLOCK * BLOCKS_IN_RUN);
                prefetch_run(block, SLAB_RUNS + at % RUNS_IN_BLOCK);
                open_run(block, at % RUNS_IN_BLOCK, &slab[at - first][group]);
            }
        NO_UNROLL for (int token = 0; token < n_tokens; token += TOKENS)
            multiply_slab(slab, count, x + (size_t)token * n_runs + first * TOKENS, n_runs * TOKENS, kept + token);
    }
    NO_UNROLL for (int token = 0; token < n_tokens; token++)
        UNROLL for (int g = 0; g < GROUPS; g++) put(target, token, g, kept[token][g]);
}

TASK void matmul(int task, PRODUCT_PARAMETERS, int tile, int is_padded, global const int *real_count) {
    n_tokens = is_padded ? *real_count : n_tokens;
    const int n_runs = columns / 32, row_tiles = TASK_ROWS / (GROUPS * LANES), row = task % row_tiles * GROUPS * LANES;
    const int start = ROUTED ? spans[task / row_tiles * 2] : 0, count = ROUTED ? spans[task / row_tiles * 2 + 1] : n_tokens;
    if (!count) return;
    const int slab_row = SLAB_ROW(row, start);
    if (!IN_SLAB(slab_row)) return;
    block_t rows = weights + (size_t)(slab_row / LANES) * (columns / BLOCK_SIZE) * GROUP_BLOCK_BYTES;
    global const ActivationBlock *x = (global const ActivationBlock *)operand + (size_t)start * n_runs;
    if (count == 1) return stream_tokens(1, 1, rows, n_runs, x, tile, TARGET(row, slab_row, start));
#if OPERAND != FLOATS
    if (count == 2) return stream_tokens(2, 2, rows, n_runs, x, TOKENS, TARGET(row, slab_row, start));
    NO_UNROLL for (int first = 0; first < count && count <= STREAMED_TOKENS; first += TOKENS)
        stream_tokens(TOKENS, count - first, rows, n_runs, x + (size_t)first * n_runs, TOKENS, TARGET(row, slab_row, start + first));
    if (count <= STREAMED_TOKENS) return;
#endif
    NO_UNROLL for (int first = 0; first < count; first += TOKEN_BLOCK)
        multiply_tokens(rows, n_runs, x + (size_t)first * n_runs, min(TOKEN_BLOCK, count - first), TARGET(row, slab_row, start + first));
}
