// DFlash2's convolution along the rows of a block, whose weights depend on the row:
//
//   out[row][c] = sum over tap of (base[tap][c] + dynamic[row][tap][c / GROUP_SIZE]) * x[row - tap][c]
//
// Blocks of `block_size` rows lie one after another, and no tap reaches past its block's first row. Rows have `width`
// values, and start `*_stride` floats apart. A task is 16 values of one row.
//
// Constants from Python:
//   N_TAPS      the length of the convolution's kernel
//   GROUP_SIZE  this many neighbouring columns share a dynamic weight

// Returns the dynamic weights of the 16 columns from `column` on.
INLINE float16 group_weights(global const float *dynamic, int column, int width) {
#if GROUP_SIZE % 16 == 0
    return dynamic[column / GROUP_SIZE];
#else
    float weights[16];
#pragma unroll
    for (int lane = 0; lane < 16; lane++) {
        weights[lane] = dynamic[min(column + lane, width - 1) / GROUP_SIZE];
    }
    return vload16(0, weights);
#endif
}

TASK void convolve_block(int task, global const float *x, int x_stride, int width, int block_size,
                         global const float *base, global const float *dynamic, int dynamic_stride, global float *out,
                         int out_stride) {
    const int tasks_per_row = (width + 15) / 16;
    const int row = task / tasks_per_row;
    const int column = 16 * (task % tasks_per_row);
    const int n_taps = min(N_TAPS, row % block_size + 1);
    dynamic += (size_t)row * dynamic_stride;
    float16 sum = 0;
    NO_UNROLL
    for (int tap = 0; tap < n_taps; tap++) {
        const float16 fixed = load_masked(base + tap * width, column, width);
        const float16 weights = fixed + group_weights(dynamic + tap * (width / GROUP_SIZE), column, width);
        sum = fma(weights, load_masked(x + (size_t)(row - tap) * x_stride, column, width), sum);
    }
    store_masked(sum, out + (size_t)row * out_stride, column, width);
}
