// Whole values of one interleaved row, for kernels that do not multiply codes directly.
#if !VECTORS
INLINE block_t row_start(global const uchar *matrix, int row, int columns) {
    return (block_t){matrix + (size_t)(row / LANES) * (columns / BLOCK) * LANE_BLOCK_BYTES, row % LANES};
}

// Values 16 * index onwards.
INLINE float16 read16(block_t row, uint index) {
#if CODE_BITS
    block_t block = next_block(row, index / (BLOCK / 16));
    int run = index / 2 % (BLOCK / 32), part = index % 2, first = 4 * part;
    uint4 words = (uint4)(codes(block, run, first), codes(block, run, first + 1), codes(block, run, first + 2),
                          codes(block, run, first + 3));
#if SIGNED_CODES
    return convert_float16(as_char16(words)) * scale(block, run, part);
#else
    return fma(convert_float16(as_uchar16(words)), (float16)scale(block, run, part), (float16)bias(block, run, part));
#endif
#else
    float values[16];
    UNROLL for (int i = 0; i < 16; i++) values[i] = value(next_block(row, 16 * index + i));
    return vload16(0, values);
#endif
}
#endif
