// The plain matmul, all in FP32. A GPU runs it if the fast kernels have failed their check on that device.
//
// A task multiplies one weight row by up to TOKENS tokens. Neighbouring tasks take neighbouring rows, since those are
// interleaved in memory. The activations are [token][column] floats. common.cl describes the arguments.
//
// Constants from kernels.py: TOKENS, which is 1 for MoE experts.
TASK void matmul_plain(int task, MATMUL_PARAMETERS) {
    const Matmul op = {MATMUL_ARGUMENTS};
    const int row = task % rows_per_token(&op);
    const int first_token = task / rows_per_token(&op) * TOKENS;
    if (!is_token(&op, first_token)) {
        return;
    }
    const int slab_row = slab_row_of(&op, row, first_token);
    if (!in_slab(&op, slab_row)) {
        return;
    }
    const block_t weight_row = row_start(weights, slab_row, columns);
    global const float *x = (global const float *)operand + (size_t)first_token * columns;

    float totals[TOKENS] = {0};
    for (int i = 0; i < columns / 16; i++) {
        const float16 w = dequantize16(weight_row, i);
        UNROLL
        for (int t = 0; t < TOKENS; t++) {
            if (first_token + t < n_tokens) {
                totals[t] += sum16(w * vload16(i, x + t * columns));
            }
        }
    }
    UNROLL
    for (int t = 0; t < TOKENS; t++) {
        if (first_token + t < n_tokens) {
            store_result(tile_output(&op, row, slab_row, first_token), t, 0, totals[t]);
        }
    }
}
