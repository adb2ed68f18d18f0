// The plain matmul, in f32. A task is one row of weights for up to TOKENS tokens; neighbours take neighbouring rows.
TASK void matmul_plain(int task, global const uchar *weights, int n_rows, int columns, global const uchar *operand,
                       int n_tokens, global float *out, int out_stride, int accumulate) {
    int row = task % n_rows, first = task / n_rows * TOKENS;
    block_t start = row_start(weights, row, columns);
    global const float *x = (global const float *)operand + (size_t)first * columns;
    float totals[TOKENS] = {0};
    for (int piece = 0; piece < columns / 16; piece++) {
        float16 w = read16(start, piece);
        UNROLL for (int t = 0; t < TOKENS; t++)
            if (first + t < n_tokens) totals[t] += sum16(w * vload16(piece, x + t * columns));
    }
    UNROLL for (int t = 0; t < TOKENS; t++) {
        global float *result = out + (size_t)(first + t) * out_stride + row;
        if (first + t < n_tokens) *result = totals[t] + (accumulate ? *result : 0);
    }
}
