// The prefill matmul for quantized weights on a CPU with AMX. A task multiplies 32 weight rows by all tokens.
//
// Integer products would have to leave the tile registers for the scales of each sub-block of 32 columns, so both sides
// are BF16. A panel of columns is dequantized into L1 once, and meets the tokens 32 at a time. That uses all eight tile
// registers: four for the sums of 2 x 16 tokens by 2 x 16 rows, and two for each operand.
//
// The weights come in groups of 16 interleaved rows (see weight_rows_cpu.cl). The activations lie as
// [tile of 32 tokens][sub-block][token], 32 BF16 values each (see ../operand.cl). common.cl describes the arguments.
//
// Constants from Python: GROUPS (2), LANES (16), TOKENS (32), WORDS (16 in a sub-block of BF16), and the format's
// BLOCK_SIZE, SIGNED_CODES and VALUES_PER_SCALE.
#define PANEL_SUBS 16
#define TOKENS_PER_PASS 512  // The weights are dequantized once for this many tokens, whose totals are on the stack.

// The tile registers. "Upper" is the first 16 tokens, and "left" the first group of rows.
#define UPPER_LEFT 0
#define UPPER_RIGHT 1
#define LOWER_LEFT 2
#define LOWER_RIGHT 3
#define UPPER_TOKENS 4
#define LOWER_TOKENS 5
#define LEFT_WEIGHTS 6
#define RIGHT_WEIGHTS 7
#define TILE_ROW_BYTES 64

// Fills `words` with a sub-block of one group, two BF16 weights to a word, in the order 0 2 1 3 within each four.
INLINE void dequantize_to_bf16(block_t block, int sub, vint *words) {
    code_t code_words[8];
    sub_block_codes(block, sub, code_words);
    UNROLL
    for (int j = 0; j < 8; j++) {
        const vint four_codes = AS(vint, code_words[j]);
        const int part = 4 * j / VALUES_PER_SCALE;
        vuint values[4];
        UNROLL
        for (int i = 0; i < 4; i++) {
#if SIGNED_CODES
            const vint code = (four_codes << (24 - 8 * i)) >> 24;
            values[i] = to_bfloats(TO_FLOATS(code) * scale(block, sub, part));
#else
            const vint code = (four_codes >> (8 * i)) & 255;
            values[i] = to_bfloats(fma(TO_FLOATS(code), scale(block, sub, part), bias(block, sub, part)));
#endif
        }
        UNROLL
        for (int i = 0; i < 2; i++) {
            words[2 * j + i] = AS(vint, values[i] | (values[i + 2] << 16));
        }
    }
}

// Multiplies the task's `rows` by up to TOKENS_PER_PASS tokens, one panel of columns after another.
INLINE void multiply_by_panels(WeightRows rows, int n_subs, global const ActivationBlock *x, int n_tokens,
                               Output output) {
    DECLARE_TILES;
    vint panel[PANEL_SUBS][GROUPS][WORDS];
    vfloat totals[TOKENS_PER_PASS][GROUPS];
    Span span;
    const int totals_stride = sizeof(totals[0]);
    NO_UNROLL
    for (int first_sub = 0; first_sub < n_subs; first_sub += PANEL_SUBS) {
        const int panel_subs = min(PANEL_SUBS, n_subs - first_sub);
        NO_UNROLL
        for (int group = 0; group < GROUPS; group++) {
            NO_UNROLL
            for (uint sub = first_sub; sub < first_sub + panel_subs; sub++) {
                const block_t block = span_for_panel(rows, group, sub, first_sub, &span);
                dequantize_to_bf16(block, sub % SPAN_SUBS, panel[sub - first_sub][group]);
            }
        }
        NO_UNROLL
        for (int token = 0; token < n_tokens; token += TOKENS) {
            global const ActivationBlock *x_tile = x + (size_t)token * n_subs + first_sub * TOKENS;
            vfloat *upper = totals[token];
            vfloat *lower = totals[token + 16];
            if (first_sub > 0) {
                LOAD_TILE(UPPER_LEFT, upper, totals_stride);
                LOAD_TILE(UPPER_RIGHT, upper + 1, totals_stride);
                LOAD_TILE(LOWER_LEFT, lower, totals_stride);
                LOAD_TILE(LOWER_RIGHT, lower + 1, totals_stride);
            } else {
                ZERO_TILE(UPPER_LEFT);
                ZERO_TILE(UPPER_RIGHT);
                ZERO_TILE(LOWER_LEFT);
                ZERO_TILE(LOWER_RIGHT);
            }
            NO_UNROLL
            for (int sub = 0; sub < panel_subs; sub++) {
                LOAD_TILE(UPPER_TOKENS, x_tile, TILE_ROW_BYTES);
                LOAD_TILE(LEFT_WEIGHTS, panel[sub][0], TILE_ROW_BYTES);
                MULTIPLY_BFLOATS(UPPER_LEFT, UPPER_TOKENS, LEFT_WEIGHTS);
                LOAD_TILE(RIGHT_WEIGHTS, panel[sub][1], TILE_ROW_BYTES);
                MULTIPLY_BFLOATS(UPPER_RIGHT, UPPER_TOKENS, RIGHT_WEIGHTS);
                LOAD_TILE(LOWER_TOKENS, x_tile + 16, TILE_ROW_BYTES);
                MULTIPLY_BFLOATS(LOWER_LEFT, LOWER_TOKENS, LEFT_WEIGHTS);
                MULTIPLY_BFLOATS(LOWER_RIGHT, LOWER_TOKENS, RIGHT_WEIGHTS);
                x_tile += TOKENS;
            }
            STORE_TILE(UPPER_LEFT, upper, totals_stride);
            STORE_TILE(UPPER_RIGHT, upper + 1, totals_stride);
            STORE_TILE(LOWER_LEFT, lower, totals_stride);
            STORE_TILE(LOWER_RIGHT, lower + 1, totals_stride);
        }
    }
    NO_UNROLL
    for (int token = 0; token < n_tokens; token++) {
        UNROLL
        for (int g = 0; g < GROUPS; g++) {
            store_group(output, token, g, totals[token][g]);
        }
    }
}

// If the batch `is_padded`, `real_count` says how many of its tokens are real.
TASK void matmul_amx(int task, MATMUL_PARAMETERS, int is_padded, global const int *real_count, global ulong *damage) {
    const Matmul op = {MATMUL_ARGUMENTS};
    const int n_subs = columns / 32;
    const int row = task * GROUPS * LANES;
    const int count = is_padded ? *real_count : n_tokens;
    const WeightRows rows = weight_rows(weights, row, columns, damage);
    configure_tiles();
    NO_UNROLL
    for (int done = 0; done < count; done += TOKENS_PER_PASS) {
        global const ActivationBlock *x = (global const ActivationBlock *)operand + (size_t)done * n_subs;
        multiply_by_panels(rows, n_subs, x, min(TOKENS_PER_PASS, count - done), tile_output(&op, row, row, done));
    }
    release_tiles();
}
