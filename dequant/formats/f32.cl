// The reader and writer of F32. It is IEEE single precision. With IN_ROWS the values lie one after another, as in a
// GGUF file or the KV cache. Otherwise they are weights that were repacked for matmul: see ../interleaved.cl.
#if IN_ROWS
// Returns 16 values, from value 16 * index on.
INLINE float16 dequantize16(global const uchar *row, uint index) {
    return vload16(index, (global const float *)row);
}

// Stores 16 values, from value 16 * index on.
INLINE void quantize(global uchar *row, int index, const float16 *x) {
    vstore16(*x, index, (global float *)row);
}

INLINE float read_one(global const uchar *row, int index) {
    return ((global const float *)row)[index];
}

INLINE void write_one(global uchar *row, int index, float x) {
    ((global float *)row)[index] = x;
}
#else
// Matmul reads every format by blocks, through `block_t`. Depending on the kernel, that stands for one weight row's
// block or for the same block of several rows, and `real_t` is a float or a vector with a lane for each row.
// In this format a block is one value.
// It is read as one 32-bit word.
INLINE real_t float_value(block_t block) {
    return from_bits(read_word(block, 0));
}
#endif
