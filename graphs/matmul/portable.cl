// The plain matmul, in f32. A task is one row of weights for up to TOKENS tokens; neighbours take neighbouring rows.
TASK void matmul_plain(int task, PRODUCT_PARAMETERS) {
    const int row = task % TASK_ROWS, first = task / TASK_ROWS * TOKENS;
    if (!IS_TOKEN(first)) return;
    const int slab_row = SLAB_ROW(row, first);
    if (!IN_SLAB(slab_row)) return;
    block_t start = row_start(weights, slab_row, columns);
    global const float *x = (global const float *)operand + (size_t)first * columns;
    float totals[TOKENS] = {0};
    for (int piece = 0; piece < columns / 16; piece++) {
        float16 w = dequantize16(start, piece);
        UNROLL for (int t = 0; t < TOKENS; t++)
            if (first + t < n_tokens) totals[t] += sum16(w * vload16(piece, x + t * columns));
    }
    UNROLL for (int t = 0; t < TOKENS; t++)
        if (first + t < n_tokens) put_sum(TARGET(row, slab_row, first), t, 0, totals[t]);
}
