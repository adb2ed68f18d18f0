// The int16 matmul for CPUs. A task takes a strip of ROW_VECTORS * LANES weight rows, a row in each vector lane, and
// up to `task_tokens` tokens. It rounds one panel of the strip into L1, and streams the tokens past it.
//
// layout_cpu.cl describes the operands, and attention/tiled_simd.cl has the products.
//
// Constants from Python: ROW_VECTORS, and MAX_TASK_TOKENS, whose totals are on the stack.
#define TOKEN_PREFETCH_WORDS 512

// One panel of a strip of weight rows.
typedef struct {
    vint words[PANEL_SUBS * SUB_WORDS][ROW_VECTORS];
    vint corrections[ROW_VECTORS];
    vfloat scales[ROW_VECTORS];
} Panel;

// Rounds `n_subs` times 32 columns of a group of rows, from `block` on, into vector `r` of the panel.
NOINLINE void round_weights(block_t block, int n_subs, Panel *panel, int r) {
    vfloat squares[4] = {0};
    vfloat magnitudes[4] = {0};
    NO_UNROLL
    for (int column = 0; column < 32 * n_subs; column += 4) {
        UNROLL
        for (int i = 0; i < 4; i++) {
            const vfloat value = float_value(next_block(block, column + i));
            squares[i] = fma(value, value, squares[i]);
            magnitudes[i] = MAX(magnitudes[i], fabs(value));
        }
    }
    const vfloat max_abs = MAX(MAX(magnitudes[0], magnitudes[1]), MAX(magnitudes[2], magnitudes[3]));
    panel->scales[r] = CODE_STEP((squares[0] + squares[1]) + (squares[2] + squares[3]), max_abs);
    const vfloat inverse_step = 1 / panel->scales[r];
    panel->corrections[r] = 0;
    NO_UNROLL
    for (int sub = 0; sub < n_subs; sub++) {
        UNROLL
        for (int j = 0; j < SUB_WORDS; j++) {
            const block_t first = next_block(block, 32 * sub + j);
            PREFETCH_L2(next_block(first, PANEL_COLUMNS + j));
            const vfloat low = fma(float_value(first), inverse_step, (vfloat)ROUNDING_MAGIC);
            const vfloat high = fma(float_value(next_block(first, SUB_WORDS)), inverse_step, (vfloat)ROUNDING_MAGIC);
            panel->words[sub * SUB_WORDS + j][r] = PAIR_OF(vint, low, high);
        }
        if (WINOGRAD) {
            panel->corrections[r] += winograd_correction(SUB_WORDS, &panel->words[sub * SUB_WORDS][r], ROW_VECTORS);
        }
    }
}

// Adds the products of a panel and one tile of tokens to `totals`.
NOINLINE void multiply_tile(const Panel *panel, int n_subs, const int *x, global const TokenScale *scales,
                            vfloat totals[][ROW_VECTORS]) {
    vint sums[TILE_TOKENS][ROW_VECTORS];
    UNROLL
    for (int t = 0; t < TILE_TOKENS; t++) {
        UNROLL
        for (int r = 0; r < ROW_VECTORS; r++) {
            sums[t][r] = WINOGRAD ? panel->corrections[r] + scales[t].correction : 0;
        }
    }
    // A turn takes eight words, which is half of 32 columns.
    NO_UNROLL
    for (long turn = 0; turn < 2 * n_subs; turn++) {
        const Columns tokens = {x + turn / 2 * TILE_TOKENS * SUB_WORDS + turn % 2 * 8, SUB_WORDS, 1, 0};
        UNROLL
        for (int word = 0; word < 8 * TILE_TOKENS; word += 16) {
            PREFETCH(x + TOKEN_PREFETCH_WORDS + 8 * TILE_TOKENS * turn + word);
        }
#if WINOGRAD
        UNROLL
        for (int n = 0; n < WINOGRAD_WORDS; n += 2) {
            add_winograd_products(panel->words + 8 * turn, tokens, n, sums);
        }
        UNROLL
        for (int n = WINOGRAD_WORDS; n < 8; n++) {
            add_products(panel->words + 8 * turn, tokens, n, sums);
        }
#else
        // If this were unrolled, the compiler would regroup the sums into chains that spill AVX2's registers.
        NO_UNROLL
        for (long n = 0; n < 8; n++) {
            add_products(panel->words + 8 * turn, tokens, n, sums);
        }
#endif
    }
    UNROLL
    for (int t = 0; t < TILE_TOKENS; t++) {
        UNROLL
        for (int r = 0; r < ROW_VECTORS; r++) {
            totals[t][r] = fma(TO_FLOATS(sums[t][r]) * panel->scales[r], (vfloat)scales[t].scale, totals[t][r]);
        }
    }
}

// `affine` has a factor for each row's results, and `affine_stride` further on a bias, unless that stride is 0.
TASK void matmul_int16(int task, global const uchar *weights, int n_rows, int columns, global const int *codes,
                       global const TokenScale *scales, int n_tokens, int padded_tokens, int task_tokens,
                       global float *out, int out_stride, int accumulate, global const float *affine,
                       int affine_stride) {
    const int n_strips = (n_rows / LANES + ROW_VECTORS - 1) / ROW_VECTORS;
    const int first_group = task % n_strips * ROW_VECTORS;
    const int n_groups = min(ROW_VECTORS, n_rows / LANES - first_group);
    const int first_token = task / n_strips * task_tokens;
    const int count = min(task_tokens, n_tokens - first_token);

    vfloat totals[MAX_TASK_TOKENS][ROW_VECTORS];
    NO_UNROLL
    for (int token = 0; token < ROUND_UP(count, TILE_TOKENS); token++) {
        UNROLL
        for (int r = 0; r < ROW_VECTORS; r++) {
            totals[token][r] = 0;
        }
    }
    Panel panel;
    NO_UNROLL
    for (int index = 0; index * PANEL_COLUMNS < columns; index++) {
        const int n_subs = min(PANEL_SUBS, columns / 32 - index * PANEL_SUBS);
        NO_UNROLL
        for (int r = 0; r < ROW_VECTORS; r++) {
            // A strip that reaches past the last group repeats it.
            const size_t group = first_group + min(r, n_groups - 1);
            const block_t start = weights + group * columns * GROUP_BLOCK_BYTES;
            round_weights(next_block(start, index * PANEL_COLUMNS), n_subs, &panel, r);
        }
        NO_UNROLL
        for (int token = 0; token < count; token += TILE_TOKENS) {
            // The products serve the stack too, so they take private pointers. A CPU has only one address space.
            const int *x = (const int *)(ulong)(codes + tile_start(index, first_token + token, padded_tokens));
            multiply_tile(&panel, n_subs, x, scales + index * padded_tokens + first_token + token, totals + token);
        }
    }
    NO_UNROLL
    for (int token = 0; token < count; token++) {
        NO_UNROLL
        for (int r = 0; r < n_groups; r++) {
            const int row = (first_group + r) * LANES;
            global float *results = out + (size_t)(first_token + token) * out_stride + row;
            PREFETCH(results + 8 * out_stride);
            vfloat sums = totals[token][r];
            if (affine_stride) {
                sums = fma(sums, load_lanes(affine + row), load_lanes(affine + affine_stride + row));
            }
            store_lanes(accumulate ? sums + load_lanes(results) : sums, results);
        }
    }
}
