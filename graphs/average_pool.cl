// Averages each square of `size` x `size` patches into one token, and standardizes it:
//
//     out = (mean * factor - bias) * scale
//
// `x` has a row of `width` floats for each patch, and `out` for each token, both in reading order. An image is
// `n_columns` tokens wide. Rows start `*_stride` floats apart. `bias` and `scale` have `width` floats, and count only
// if `standardize` is set. A task is 16 values of a token. The kernel needs no constants from Python.
TASK void average_pool(int task, global const float *x, int x_stride, int width, int n_columns, int size, float factor,
                       int standardize, global const float *bias, global const float *scale, global float *out,
                       int out_stride) {
    const int tasks_per_token = (width + 15) / 16;
    const int token = task / tasks_per_token;
    const int channel = 16 * (task % tasks_per_token);
    const int patches_per_row = n_columns * size;
    const size_t first_patch = token / n_columns * size * patches_per_row + token % n_columns * size;

    float16 sum = 0;
    NO_UNROLL
    for (int i = 0; i < size * size; i++) {
        const size_t patch = first_patch + i / size * patches_per_row + i % size;
        sum += load_masked(x + patch * x_stride, channel, width);
    }
    float16 values = sum * (factor / (size * size));
    if (standardize) {
        values = (values - load_masked(bias, channel, width)) * load_masked(scale, channel, width);
    }
    store_masked(values, out + (size_t)token * out_stride, channel, width);
}
