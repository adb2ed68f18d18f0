// out = (base + (norm(x) * weight + bias) * gate) * factor, of which each step but the factor may be left out. A row is cut
// into pieces of `size`, such as heads, and each has its own norm. A crew takes one piece.
// The pieces of x and of the gate start `pitch` apart; those of the base and the result lie side by side.
TASK void norm_gate_add(int task, global const float *x, int x_stride, int x_pitch, int size, int n_pieces, int normalize, float epsilon,
                int has_weight, global const float *weight, int has_bias, global const float *bias, int weight_pitch,
                int gating, global const float *gate, int gate_stride, int gate_pitch,
                int has_base, global const float *base, int base_stride, float factor, global float *out, int out_stride) {
    const size_t token = task / THREADS_PER_ROW / n_pieces;
    const int piece = task / THREADS_PER_ROW % n_pieces;
    x += token * x_stride + piece * x_pitch, gate += token * gate_stride + piece * gate_pitch;
    base += token * base_stride + piece * size, out += token * out_stride + piece * size;
    weight += piece * weight_pitch, bias += piece * weight_pitch;
    float norm = 1, mean = 0;
    if (has_bias) {
        float16 sums = 0;
        NO_UNROLL for (int at = 16 * THREAD_IN_ROW; at < size; at += 16 * THREADS_PER_ROW) sums += load_masked(x, at, size);
        mean = row_reduce_sum(sum16(sums)) / size;
    }
    if (normalize) {
        float16 squares = 0;
        NO_UNROLL for (int at = 16 * THREAD_IN_ROW; at < size; at += 16 * THREADS_PER_ROW) {
            const float16 values = at + IOTA16 < size ? load_masked(x, at, size) - mean : 0;
            squares = fma(values, values, squares);
        }
        norm = 1 / sqrt(row_reduce_sum(sum16(squares)) / size + epsilon);
    }
    NO_UNROLL for (int at = 16 * THREAD_IN_ROW; at < size; at += 16 * THREADS_PER_ROW) {
        float16 values = (load_masked(x, at, size) - mean) * norm;
        if (has_weight) values *= load_masked(weight, at, size);
        if (has_bias) values += load_masked(bias, at, size);
        if (gating) {
            const float16 opening = load_masked(gate, at, size);
            values *= gating == SILU ? opening * sigmoid16(opening) : sigmoid16(opening);
        }
        if (has_base) values += load_masked(base, at, size);
        store_masked(values * factor, out, at, size);
    }
}

// x = cap * tanh(x / cap). A task is 16 values.
TASK void softcap(int task, global float *x, float cap) { vstore16(softcap16(vload16(task, x), cap), task, x); }
