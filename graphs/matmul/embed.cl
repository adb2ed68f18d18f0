// Dequantizes the matrix rows that `tokens` names, where this slab holds them. A task is 16 values.
TASK void embed(int task, global const uchar *slab, int first_row, int n_rows, int columns, global const int *tokens,
                float factor, global float *out) {
    int token = task / (columns / 16), piece = task % (columns / 16), row = tokens[token] - first_row;
    if (row >= 0 && row < n_rows) vstore16(dequantize16(row_start(slab, row, columns), piece) * factor, task, out);
}
