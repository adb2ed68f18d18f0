// Converts rows from the format `from_` to the format `to_`: quantizes, dequantizes, or changes a float's width.
// A task is 32 values. Both sides are [outer][inner] rows with any strides in bytes, so heads may be interleaved.
// Only a floating-point row can end inside a vector, and its last values then go one by one.
TASK void convert(int task, global const uchar *source, long source_outer, long source_inner, global uchar *target,
                  long target_outer, long target_inner, int n_inner, int width) {
    int runs = (width + 31) / 32, run = task % runs, row = task / runs;
    source += row / n_inner * source_outer + row % n_inner * source_inner;
    target += row / n_inner * target_outer + row % n_inner * target_inner;
    float16 values[2] = {0};
#if !from_CODE_BITS && !to_CODE_BITS
    if (32 * run + 32 > width) {
        NO_UNROLL for (int i = 32 * run; i < width; i++) to_write_one(target, i, from_read_one(source, i));
        return;
    }
#endif
    UNROLL for (int i = 0; i < 2; i++) values[i] = from_dequantize16(source, 2 * run + i);
    UNROLL for (int i = 0; i < 32 / to_QUANTIZE_SIZE; i++) to_quantize(target, 32 / to_QUANTIZE_SIZE * run + i, values + i);
}
