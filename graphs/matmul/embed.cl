// Looks up token embeddings: out[i] = factor * row tokens[i] of the matrix, dequantized. A task is 16 values.
//
// A large matrix is cut into slabs, each in its own allocation. This one holds `n_rows` rows from `first_row` on, and
// other launches fill in the other tokens. embed.py includes the format's `row_start` and `dequantize16`.
TASK void embed(int task, global const uchar *slab, int first_row, int n_rows, int columns, global const int *tokens,
                float factor, global float *out) {
    const int tasks_per_token = columns / 16;
    const int row = tokens[task / tasks_per_token] - first_row;
    if (row >= 0 && row < n_rows) {
        const float16 values = dequantize16(row_start(slab, row, columns), task % tasks_per_token);
        vstore16(values * factor, task, out);
    }
}
