// Averages each `n_patches` consecutive rows of `x` into one row of `out`, a token, and standardizes it:
//
//     out = (mean * factor - bias) * scale
//
// Rows have `width` floats, and start `*_stride` floats apart. `bias` and `scale` have `width` floats too, and count
// only if `standardize` is set. A task is 16 values of a token. The kernel needs no constants from Python.
TASK void average_pool(int task, global const float *x, int x_stride, int width, int n_patches, float factor,
                       int standardize, global const float *bias, global const float *scale, global float *out,
                       int out_stride) {
    const int tasks_per_token = (width + 15) / 16;
    const size_t token = task / tasks_per_token;
    const int column = 16 * (task % tasks_per_token);
    x += token * n_patches * x_stride;

    float16 sum = 0;
    NO_UNROLL
    for (int patch = 0; patch < n_patches; patch++) {
        sum += load_masked(x + patch * x_stride, column, width);
    }
    float16 values = sum * (factor / n_patches);
    if (standardize) {
        values = (values - load_masked(bias, column, width)) * load_masked(scale, column, width);
    }
    store_masked(values, out + token * out_stride, column, width);
}
