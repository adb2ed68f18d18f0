// Does what embed.cl does, for a table that is mapped from the model's file, row after row. A task is 16 values.
//
// `damage` gets the address of a row that is not finite. embed.py includes the format's `dequantize16` for such rows,
// and its BLOCK_SIZE and BLOCK_BYTES.
TASK void embed_mapped(int task, global const uchar *slab, int first_row, int n_rows, int columns,
                       global const int *tokens, float factor, global float *out, global ulong *damage) {
    const int tasks_per_token = columns / 16;
    const int row = tokens[task / tasks_per_token] - first_row;
    if (row >= 0 && row < n_rows) {
        global const uchar *start = slab + (size_t)row * (columns / BLOCK_SIZE) * BLOCK_BYTES;
        const float16 values = dequantize16(start, task % tasks_per_token);
        if (any(0 * values != 0)) {
            *damage = (ulong)start;
        }
        vstore16(values * factor, task, out);
    }
}
