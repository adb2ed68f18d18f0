// Prompt matmul on AMX, for quantized weights. Integer products would have to leave the tiles for each run's scales, so
// both sides are BF16. A task is 32 rows, of which a slab is opened into L1 once and meets the tokens 32 at a time.
#define SLAB_RUNS 16
#define TOKEN_BLOCK 512

INLINE void open_run(block_t block, int run, vint *words) {
    code_t fours[8];
    sub_block_codes(block, run, fours);
    UNROLL for (int j = 0; j < 8; j++) {
        const vint four = AS(vint, fours[j]);
        const int part = 4 * j / VALUES_PER_SCALE;
        vuint values[4];
        UNROLL for (int i = 0; i < 4; i++) {
#if SIGNED_CODES
            values[i] = to_bfloats(TO_FLOATS(four << (24 - 8 * i) >> 24) * scale(block, run, part));
#else
            values[i] = to_bfloats(fma(TO_FLOATS(four >> 8 * i & 255), scale(block, run, part), bias(block, run, part)));
#endif
        }
        UNROLL for (int i = 0; i < 2; i++) words[2 * j + i] = AS(vint, values[i] | values[i + 2] << 16);
    }
}

INLINE void multiply_tokens(block_t tile, int n_runs, global const ActivationBlock *x, int n_tokens, Target target) {
    DECLARE_TILES;
    vint slab[SLAB_RUNS][GROUPS][WORDS];
    vfloat kept[TOKEN_BLOCK][GROUPS];
    const int runs_in_block = BLOCK_SIZE / 32, stride = sizeof(kept[0]);
    NO_UNROLL for (int first = 0; first < n_runs; first += SLAB_RUNS) {
        const int count = min(SLAB_RUNS, n_runs - first);
        NO_UNROLL for (int group = 0; group < GROUPS; group++)
            NO_UNROLL for (uint at = first; at < first + count; at++)
                open_run(next_block(tile, (group * n_runs + at) / runs_in_block), at % runs_in_block, slab[at - first][group]);
        NO_UNROLL for (int token = 0; token < n_tokens; token += TOKENS) {
            global const ActivationBlock *runs = x + (size_t)token * n_runs + first * TOKENS;
            vfloat *upper = kept[token], *lower = kept[token + 16];
            if (first) LOAD_TILE(0, upper, stride), LOAD_TILE(1, upper + 1, stride), LOAD_TILE(2, lower, stride), LOAD_TILE(3, lower + 1, stride);
            else ZERO_TILE(0), ZERO_TILE(1), ZERO_TILE(2), ZERO_TILE(3);
            NO_UNROLL for (int at = 0; at < count; at++, runs += TOKENS) {
                LOAD_TILE(4, runs, 64), LOAD_TILE(6, slab[at][0], 64), MULTIPLY_BFLOATS(0, 4, 6);
                LOAD_TILE(7, slab[at][1], 64), MULTIPLY_BFLOATS(1, 4, 7);
                LOAD_TILE(5, runs + 16, 64), MULTIPLY_BFLOATS(2, 5, 6), MULTIPLY_BFLOATS(3, 5, 7);
            }
            STORE_TILE(0, upper, stride), STORE_TILE(1, upper + 1, stride), STORE_TILE(2, lower, stride), STORE_TILE(3, lower + 1, stride);
        }
    }
    NO_UNROLL for (int token = 0; token < n_tokens; token++)
        UNROLL for (int g = 0; g < GROUPS; g++) put(target, token, g, kept[token][g]);
}

TASK void matmul_amx(int task, PRODUCT_PARAMETERS, int is_padded, global const int *real_count) {
    const int n_runs = columns / 32, row = task * GROUPS * LANES, count = is_padded ? *real_count : n_tokens;
    block_t rows = weights + (size_t)(row / LANES) * (columns / BLOCK_SIZE) * GROUP_BLOCK_BYTES;
    configure_tiles();
    NO_UNROLL for (int first = 0; first < count; first += TOKEN_BLOCK)
        multiply_tokens(rows, n_runs, (global const ActivationBlock *)operand + (size_t)first * n_runs, min(TOKEN_BLOCK, count - first), TARGET(row, row, first));
    release_tiles();
}
