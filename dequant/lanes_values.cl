// Whole values of one interleaved row, for kernels that do not multiply codes directly.
#if !VECTORS && !IN_REGISTERS
INLINE block_t row_start(global const uchar *matrix, int row, int columns) {
    return (block_t){matrix + (size_t)(row / LANES) * (columns / BLOCK_SIZE) * GROUP_BLOCK_BYTES, row % LANES};
}

// Values 16 * index onwards.
INLINE float16 dequantize16(block_t row, uint index) {
#if CODE_BITS
    block_t block = next_block(row, index / (BLOCK_SIZE / 16));
    int run = index / 2 % (BLOCK_SIZE / 32), part = index % 2, first = 4 * part;
    uint4 words = (uint4)(codes(block, run, first), codes(block, run, first + 1), codes(block, run, first + 2),
                          codes(block, run, first + 3));
#if SIGNED_CODES
    return convert_float16(as_char16(words)) * scale(block, run, part);
#else
    return fma(convert_float16(as_uchar16(words)), (float16)scale(block, run, part), (float16)bias(block, run, part));
#endif
#else
    float values[16];
    UNROLL for (int i = 0; i < 16; i++) values[i] = float_value(next_block(row, 16 * index + i));
    return vload16(0, values);
#endif
}
#endif

#if VECTORS && CODE_BITS && !POINT_WORDS
INLINE void sub_block_codes(block_t block, int run, code_t *words) { UNROLL for (int j = 0; j < 8; j++) words[j] = codes(block, run, j); }
#endif

#if VECTORS && IN_REGISTERS
// One block from each of LANES rows that lie `stride` bytes apart. The compiler drops the words that nobody reads.
INLINE void gather_block(global const uchar *block, const int stride, RegisterBlock *gathered) {
    const int n_words = BLOCK_BYTES / 4;
    global const uchar *words = block + EXTRA_BYTES;
    if (CENTRED) {  // reading past a short block is faster, and stays in its page
        vuint four[4];
        transpose_words(words, stride, four);
        UNROLL for (int i = 0; i < MIN(n_words, 4); i++) gathered->words[i] = four[i];
        return;
    }
    UNROLL for (int lane = 0; lane < LANES; lane++) {
        if (EXTRA_BYTES) gathered->extra[lane] = *(global const ushort *)(block + lane * stride);
        UNROLL for (int i = 0; i < n_words % 4; i++) gathered->words[i][lane] = as_uint(vload4(i, words + lane * stride));
    }
    UNROLL for (int i = n_words % 4; i < n_words; i += 4) transpose_words(words + 4 * i, stride, gathered->words + i);
}
#endif

#if !VECTORS && IN_REGISTERS
#if CODE_BITS
// A sub-group reads one block of LANES interleaved rows, a row to a lane.
INLINE void load_block(global const uchar *start, RegisterBlock *block) {
    const int n_words = BLOCK_BYTES / 4;
    global const uint *words = (global const uint *)start;
    UNROLL for (int i = 0; i + 4 <= n_words; i += 4) {
        uint4 four = intel_sub_group_block_read4(words + i * LANES);
        UNROLL for (int j = 0; j < 4; j++) block->words[i + j] = four[j];
    }
    UNROLL for (int i = n_words / 4 * 4; i < n_words; i++) block->words[i] = intel_sub_group_block_read(words + i * LANES);
    if (EXTRA_BYTES == 1) block->extra = start[HEADS_AT + LANE];
    if (EXTRA_BYTES == 2) block->extra = intel_sub_group_block_read_us((global const ushort *)(start + HEADS_AT));
}
#else
// A sub-group reads eight values of LANES interleaved rows, a row to a lane.
INLINE float8 load_values(global const uchar *start) {
    uint8 bits = EXTRA_BYTES ? convert_uint8(intel_sub_group_block_read_us8((global const ushort *)start))
                            : intel_sub_group_block_read8((global const uint *)start);
    float8 values;
    UNROLL for (int i = 0; i < 8; i++) {
        const RegisterBlock one = {{bits[i]}, bits[i]};
        values[i] = float_value(&one);
    }
    return values;
}
#endif
#endif
