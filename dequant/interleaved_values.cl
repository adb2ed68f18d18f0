// Loading and dequantizing that build on a format's reader: `codes`, `scale` and `bias` (see codes.cl), or
// `float_value` for a floating-point format.
//
// A block is read as 32-bit words, and the one or two bytes that are left over, usually an FP16 scale, are its "extra"
// bytes. Weights lie in groups of LANES rows. One block of a whole group takes GROUP_BLOCK_BYTES, in this order, so
// that one load gets the same word of every row. Its extra bytes start at GROUP_EXTRAS_AT.
//
//   [word 0 of each row][word 1 of each row] ... [the extra bytes of each row]
//
// Constants from format.py: BLOCK_SIZE, BLOCK_BYTES, EXTRA_BYTES (BLOCK_BYTES modulo 4), CODE_BITS (0 for floating
// point), SIGNED_CODES, CENTRED (set for the KV cache types kv4, kv3 and kv2), and POINT_WORDS (set for i-quants).
// VECTORS and IN_REGISTERS select one of the four sections below.

// One work-item reads one row from memory. The embedding lookup, the plain matmul and copies for oneDNN do that.
#if !VECTORS && !IN_REGISTERS
// Returns the first block of `row`.
INLINE block_t row_start(global const uchar *matrix, int row, int columns) {
    global const uchar *group = matrix + (size_t)(row / LANES) * (columns / BLOCK_SIZE) * GROUP_BLOCK_BYTES;
    return (block_t){group, row % LANES};
}

// Returns 16 values of the row, from value 16 * index on.
INLINE float16 dequantize16(block_t row, uint index) {
#if CODE_BITS
    const block_t block = next_block(row, index / (BLOCK_SIZE / 16));
    const int sub = index / 2 % (BLOCK_SIZE / 32);  // The sub-block of 32 values.
    const int part = index % 2;                     // Its first or second 16 values.
    const int first = 4 * part;
    const uint4 words = (uint4)(codes(block, sub, first), codes(block, sub, first + 1), codes(block, sub, first + 2),
                                codes(block, sub, first + 3));
#if SIGNED_CODES
    return convert_float16(as_char16(words)) * scale(block, sub, part);
#else
    return fma(convert_float16(as_uchar16(words)), (float16)scale(block, sub, part), (float16)bias(block, sub, part));
#endif
#else
    float values[16];
    UNROLL
    for (int i = 0; i < 16; i++) {
        values[i] = float_value(next_block(row, 16 * index + i));
    }
    return vload16(0, values);
#endif
}
#endif

// A CPU's matmul reads LANES rows at once. The i-quants have their own version of this, in grids.cl.
#if VECTORS && CODE_BITS && !POINT_WORDS
// Fills `words` with the eight words of codes of a sub-block of 32 values.
INLINE void sub_block_codes(block_t block, int sub, code_t *words) {
    UNROLL
    for (int word = 0; word < 8; word++) {
        words[word] = codes(block, sub, word);
    }
}
#endif

// A CPU's attention interleaves rows of the KV cache as it goes, in registers.
#if VECTORS && IN_REGISTERS
// Loads one block from each of LANES rows in GGUF's layout that lie `stride` bytes apart. The extra bytes must come
// first in the block. The compiler drops the loads of words that nobody reads.
INLINE void gather_block(global const uchar *block, const int stride, RegisterBlock *gathered) {
    const int n_words = BLOCK_BYTES / 4;
    global const uchar *words = block + EXTRA_BYTES;
    if (CENTRED) {
        // These blocks have four words or fewer. Reading past a short one is faster, and stays in the KV cache's page.
        vuint four[4];
        transpose_words(words, stride, four);
        UNROLL
        for (int i = 0; i < MIN(n_words, 4); i++) {
            gathered->words[i] = four[i];
        }
        return;
    }
    // Words are transposed four at a time. Those that do not fill a four go first, lane by lane.
    const int n_single_words = n_words % 4;
    UNROLL
    for (int lane = 0; lane < LANES; lane++) {
        if (EXTRA_BYTES) {
            gathered->extra[lane] = *(global const ushort *)(block + lane * stride);
        }
        UNROLL
        for (int i = 0; i < n_single_words; i++) {
            gathered->words[i][lane] = as_uint(vload4(i, words + lane * stride));
        }
    }
    UNROLL
    for (int i = n_single_words; i < n_words; i += 4) {
        transpose_words(words + 4 * i, stride, gathered->words + i);
    }
}
#endif

// A GPU's sub-group reads LANES rows with block loads, and each work-item gets one row.
#if !VECTORS && IN_REGISTERS
#if CODE_BITS
// Loads the work-item's row of the group's block at `start`.
INLINE void load_block(global const uchar *start, RegisterBlock *block) {
    const int n_words = BLOCK_BYTES / 4;
    global const uint *words = (global const uint *)start;
    UNROLL
    for (int i = 0; i + 4 <= n_words; i += 4) {
        const uint4 four = intel_sub_group_block_read4(words + i * LANES);
        UNROLL
        for (int j = 0; j < 4; j++) {
            block->words[i + j] = four[j];
        }
    }
    UNROLL
    for (int i = n_words / 4 * 4; i < n_words; i++) {
        block->words[i] = intel_sub_group_block_read(words + i * LANES);
    }
    if (EXTRA_BYTES == 1) {
        block->extra = start[GROUP_EXTRAS_AT + LANE];
    }
    if (EXTRA_BYTES == 2) {
        block->extra = intel_sub_group_block_read_us((global const ushort *)(start + GROUP_EXTRAS_AT));
    }
}
#else
// Loads eight floating-point weights of the work-item's row. Each is a block: one word, or only extra bytes.
INLINE float8 load_values(global const uchar *start) {
#if EXTRA_BYTES == 1
    const uint8 bits = convert_uint8(intel_sub_group_block_read_uc8(start));
#elif EXTRA_BYTES == 2
    const uint8 bits = convert_uint8(intel_sub_group_block_read_us8((global const ushort *)start));
#else
    const uint8 bits = intel_sub_group_block_read8((global const uint *)start);
#endif
    float8 values;
    UNROLL
    for (int i = 0; i < 8; i++) {
        const RegisterBlock block = {.words = {bits[i]}, .extra = bits[i]};
        values[i] = float_value(&block);
    }
    return values;
}
#endif
#endif
