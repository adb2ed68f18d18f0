// Collapses a token's residual streams into one: out = the sum over the streams of x * sigmoid(gates).
//
// A row of x or of the gates has `n_streams` streams of `size` values side by side, and `size` is a multiple of 16.
// Rows start `*_stride` floats apart. A task is 16 values of `out`.
//
// Constants from Python:
//   HAS_GATES  0 if there are no gates, and the result is the streams' mean
TASK void mix_streams(int task, global const float *x, int x_stride, int size, int n_streams, global const float *gates,
                      int gates_stride, global float *out, int out_stride) {
    const size_t token = task / (size / 16);
    const int column = 16 * (task % (size / 16));
    x += token * x_stride + column;
    gates += token * gates_stride + column;

    float16 sum = 0;
    NO_UNROLL
    for (int stream = 0; stream < n_streams; stream++) {
        const float16 share = HAS_GATES ? sigmoid16(vload16(0, gates + stream * size)) : (float16)(1.0f / n_streams);
        sum = fma(vload16(0, x + stream * size), share, sum);
    }
    vstore16(sum, 0, out + token * out_stride + column);
}
