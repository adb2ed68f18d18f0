// Limits rows of floats to a range: out = min(max(x, low), high). `out` may be `x`.
// Rows have `width` values, and start `*_stride` floats apart. A task is 16 values. It needs no constants from Python.
TASK void clamp_rows(int task, global const float *x, int x_stride, int width, float low, float high, global float *out,
                     int out_stride) {
    const int tasks_per_row = (width + 15) / 16;
    const size_t row = task / tasks_per_row;
    const int column = 16 * (task % tasks_per_row);
    const float16 values = load_masked(x + row * x_stride, column, width);
    // Unlike fmin and fmax, comparisons let a NaN through, so that it is still reported.
    const float16 raised = values < low ? (float16)low : values;
    store_masked(raised > high ? (float16)high : raised, out + row * out_stride, column, width);
}
