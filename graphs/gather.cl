// Copies rows of floats: out[row] = x[indices[row]]. A row whose index is -1 stays as it was.
// Rows of `out` start `stride` floats apart, which is a multiple of 16, and all of a stride is copied.
// A task is 16 values. The kernel needs no constants from Python.
TASK void gather(int task, global const float *x, int x_stride, global const int *indices, global float *out,
                 int stride) {
    const int row = task / (stride / 16);
    const int vector = task % (stride / 16);
    const int source = indices[row];
    if (source >= 0) {
        vstore16(vload16(vector, x + (size_t)source * x_stride), vector, out + (size_t)row * stride);
    }
}
