// Adds a sublayer's output to each of a token's residual streams, and may normalize them for the next sublayer:
//
//     x[stream] += update * 2 * sigmoid(gates[stream])
//     out[stream] = rms_norm(x[stream]) * weight[stream] / n_streams
//
// A row of x, of `out` or of the weight has `n_streams` streams of `size` values side by side, and `size` is a multiple
// of 16. Rows start `*_stride` floats apart. THREADS_PER_ROW tasks share a stream, and take its vectors of 16 in turn:
// that is a sub-group on a GPU, and one task on a CPU.
//
// Constants from Python:
//   NORMALIZE  1 if `out` is written
TASK void add_to_streams(int task, global float *x, int x_stride, int size, int n_streams, global const float *update,
                         int update_stride, global const float *gates, int gates_stride, global const float *weight,
                         float epsilon, global float *out, int out_stride) {
    const size_t token = task / THREADS_PER_ROW / n_streams;
    const int stream = task / THREADS_PER_ROW % n_streams;
    x += token * x_stride + stream * size;
    update += token * update_stride;
    const float share = 2 / (1 + exp(-MAX(gates[token * gates_stride + stream], -80.0f)));

    float16 squares = 0;
    NO_UNROLL
    for (int i = 16 * THREAD_IN_ROW; i < size; i += 16 * THREADS_PER_ROW) {
        const float16 values = fma(vload16(0, update + i), (float16)share, vload16(0, x + i));
        vstore16(values, 0, x + i);
        squares = fma(values, values, squares);
    }
#if NORMALIZE
    out += token * out_stride + stream * size;
    weight += stream * size;
    const float factor = 1 / (n_streams * sqrt(row_reduce_sum(sum16(squares)) / size + epsilon));
    NO_UNROLL
    for (int i = 16 * THREAD_IN_ROW; i < size; i += 16 * THREADS_PER_ROW) {
        vstore16(vload16(0, x + i) * factor * vload16(0, weight + i), 0, out + i);
    }
#endif
}
