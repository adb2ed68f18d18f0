// Converts rows from one format to another: it quantizes, dequantizes, or changes the width of floats.
// A task converts 32 values. Both sides are [outer][inner] rows with any strides in bytes, so heads may be interleaved.
//
// convert.py includes the source format's code with the prefix `from_`, and the target's with `to_`. Each has CODE_BITS
// (0 for floating point), QUANTIZE_SIZE, `dequantize16` and `quantize`: see rows_values.cl.
TASK void convert(int task, global const uchar *source, long source_outer, long source_inner, global uchar *target,
                  long target_outer, long target_inner, int n_inner, int width) {
    const int n_sub_blocks = (width + 31) / 32;
    const int sub = task % n_sub_blocks;
    const int row = task / n_sub_blocks;
    source += row / n_inner * source_outer + row % n_inner * source_inner;
    target += row / n_inner * target_outer + row % n_inner * target_inner;

#if !from_CODE_BITS && !to_CODE_BITS
    // Only a floating-point row can end inside a sub-block. Its last values go one by one.
    if (32 * sub + 32 > width) {
        NO_UNROLL
        for (int i = 32 * sub; i < width; i++) {
            to_write_one(target, i, from_read_one(source, i));
        }
        return;
    }
#endif
    float16 values[2];
    UNROLL
    for (int i = 0; i < 2; i++) {
        values[i] = from_dequantize16(source, 2 * sub + i);
    }
    const int n_stores = 32 / to_QUANTIZE_SIZE;
    UNROLL
    for (int i = 0; i < n_stores; i++) {
        to_quantize(target, n_stores * sub + i, values + i);
    }
}
