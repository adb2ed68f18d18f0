// Gates one value for each residual stream, by how well the stream matches its key:
//
//     score = rms_norm(key) * key_weight . rms_norm(stream) * stream_weight / sqrt(size)
//     key = sigmoid(sign(score) * sqrt(|score|)) * value
//
// A token has `n_streams` keys and streams side by side, and one value. Each has `size` floats, a multiple of 16.
// THREADS_PER_ROW tasks share one stream of one token, and take its vectors of 16 in turn: that is a sub-group on a
// GPU, and one task on a CPU. The kernel needs no constants from Python.
#define MIN_SCORE 1e-6f

TASK void stream_gate(int task, global float *keys, int key_stride, global const float *streams, int stream_stride,
                      global const float *value, int value_stride, global const float *key_weights,
                      global const float *stream_weights, int size, int n_streams, float epsilon) {
    const size_t token = task / THREADS_PER_ROW / n_streams;
    const int first = task / THREADS_PER_ROW % n_streams * size;
    keys += token * key_stride + first;
    streams += token * stream_stride + first;
    value += token * value_stride;

    float16 products = 0;
    float16 key_squares = 0;
    float16 stream_squares = 0;
    NO_UNROLL
    for (int i = 16 * THREAD_IN_ROW; i < size; i += 16 * THREADS_PER_ROW) {
        const float16 key = vload16(0, keys + i);
        const float16 stream = vload16(0, streams + i);
        const float16 weights = vload16(0, key_weights + first + i) * vload16(0, stream_weights + first + i);
        products = fma(key * stream, weights, products);
        key_squares = fma(key, key, key_squares);
        stream_squares = fma(stream, stream, stream_squares);
    }
    const float key_norm = sqrt(row_reduce_sum(sum16(key_squares)) / size + epsilon);
    const float stream_norm = sqrt(row_reduce_sum(sum16(stream_squares)) / size + epsilon);
    const float score = row_reduce_sum(sum16(products)) / (key_norm * stream_norm * sqrt((float)size));
    const float gate = 1 / (1 + exp(-sign(score) * sqrt(MAX(fabs(score), MIN_SCORE))));
    NO_UNROLL
    for (int i = 16 * THREAD_IN_ROW; i < size; i += 16 * THREADS_PER_ROW) {
        vstore16(gate * vload16(0, value + i), 0, keys + i);
    }
}
