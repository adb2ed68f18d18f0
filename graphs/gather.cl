// Copies the rows that `indices` names, and leaves those whose index is -1. A task is 16 values.
TASK void gather(int task, global const float *x, int x_stride, global const int *indices, global float *out, int stride) {
    int row = task / (stride / 16), piece = task % (stride / 16);
    if (indices[row] >= 0) vstore16(vload16(piece, x + (size_t)indices[row] * x_stride), piece, out + (size_t)row * stride);
}
