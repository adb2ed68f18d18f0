// Prepares the tokens of the int16 matmul. A task applies the pending norm or activation to one token, and rounds each
// of its panels to shorts. layout_cpu.cl describes the results.

// Returns the products of neighbouring words, of which `winograd_sum` counts those that take the trick.
INLINE int16 add_neighbours_products(int16 sums, int16 words) {
#if WINOGRAD
    return dot_shorts(sums, words, words.s1032547698badcfe);
#else
    return sums;
#endif
}

// The last pair of every eight words is multiplied plainly.
INLINE int winograd_sum(int16 products) {
    const int8 pairs = products.even;
    return pairs.s0 + pairs.s1 + pairs.s2 + pairs.s4 + pairs.s5 + pairs.s6;
}

TASK void round_tokens(int task, global const float *x, int x_stride, int width, int function,
                       global const float *other, int other_stride, float epsilon, int columns, global int *codes,
                       global TokenScale *scales, int padded_tokens) {
    const size_t token = task;
    const PendingRow row = pending_row(x + token * x_stride, width, function, other + token * other_stride, epsilon);
    NO_UNROLL
    for (int panel = 0; panel * PANEL_COLUMNS < columns; panel++) {
        const int n_subs = min(PANEL_SUBS, columns / 32 - panel * PANEL_SUBS);
        float16 values[2 * PANEL_SUBS];
        float16 squares = 0;
        float16 magnitudes = 0;
        NO_UNROLL
        for (int i = 0; i < 2 * n_subs; i++) {
            values[i] = row_values(&row, panel * PANEL_COLUMNS + 16 * i);
            squares = fma(values[i], values[i], squares);
            magnitudes = MAX(magnitudes, fabs(values[i]));
        }
        const float step = CODE_STEP(sum16(squares), max16(magnitudes));
        const float16 inverse_step = 1 / step;

        const int in_tile = task % TILE_TOKENS;
        global int *out = codes + tile_start(panel, task - in_tile, padded_tokens);
        int16 products = 0;
        NO_UNROLL
        for (int sub = 0; sub < n_subs; sub++) {
            const float16 low = fma(values[2 * sub], inverse_step, (float16)ROUNDING_MAGIC);
            const float16 high = fma(values[2 * sub + 1], inverse_step, (float16)ROUNDING_MAGIC);
            const int16 words = PAIR_OF(int16, low, high);
            vstore16(words, sub * TILE_TOKENS + in_tile, out);
            products = add_neighbours_products(products, words);
        }
        scales[panel * padded_tokens + task] = (TokenScale){step, -winograd_sum(products)};
    }
}
