// Does what repack_cpu.cl does, in the gpu family: as a model loads, and after rows have come from a mapped file.
//
// A task moves a "piece" of one row: four words of a quantized block, or 16 bytes of floating-point values.
// Neighbouring tasks are the rows of a group, so a sub-group writes whole cache lines. The pieces of a block come next,
// so that a work-group uses up the lines that it reads.
//
// A "span" is `blocks_per_task` blocks: one if they are quantized, and otherwise as many as fill a piece. Rows and
// blocks past the end of the source become zeros. `source` is aligned to four bytes. Constants of the device: LANES.

// A GPU would load words at an odd address byte by byte. So this loads the aligned words around them, and shifts.
INLINE uint4 read_piece(global const uchar *source, size_t at) {
    global const uint *aligned = (global const uint *)source + at / 4;
    const uint shift = 8 * (uint)(at % 4);
    const uint4 words = vload4(0, aligned);
    if (shift == 0) {
        return words;
    }
    return (words >> shift) | ((uint4)(words.s123, aligned[4]) << (32 - shift));
}

// Reads the first `n_bytes` of a piece, and leaves zeros in the rest.
INLINE uint4 read_part_of_piece(global const uchar *from, int n_bytes) {
    uchar16 bytes = 0;
    UNROLL
    for (int i = 0; i < 15; i++) {
        if (i < n_bytes) {
            bytes[i] = from[i];
        }
    }
    return as_uint4(bytes);
}

// A row has `n_blocks` in the source, and `padded_blocks` in the target. A block's extra bytes are at `extra_at`.
TASK void repack(int task, global const uchar *source, int n_rows, int n_blocks, global uchar *target,
                 int padded_blocks, int block_bytes, int extra_at, int blocks_per_task) {
    const uint span_bytes = blocks_per_task * block_bytes;
    const uint n_words = span_bytes / 4;
    const uint extra_bytes = span_bytes % 4;
    const uint n_pieces = (n_words + 3) / 4;
    const uint lane = (uint)task % LANES;
    const uint span = (uint)task / LANES / n_pieces;
    const uint piece = (uint)task / LANES - span * n_pieces;
    const uint spans_per_row = (uint)padded_blocks >> (31 - clz(blocks_per_task));
    const uint group = span / spans_per_row;
    const int row = group * LANES + lane;
    const int first_block = (span - group * spans_per_row) * blocks_per_task;
    const size_t span_at = ((size_t)row * n_blocks + first_block) * block_bytes;
    const int n_real_blocks = row < n_rows ? n_blocks - first_block : 0;
    global uint *words = (global uint *)(target + (size_t)span * LANES * span_bytes);

    // The last piece of a block may overlap the one before it, so that nothing past the block is read.
    const uint first_word = min(4 * piece, n_words - 4);
    uint4 four = 0;
    if (n_real_blocks >= blocks_per_task) {
        four = read_piece(source, span_at + (extra_at ? 0 : extra_bytes) + 4 * first_word);
    } else if (n_real_blocks > 0) {
        four = read_part_of_piece(source + span_at, n_real_blocks * block_bytes);
    }
    if (block_bytes == 1) {
        UNROLL
        for (int i = 0; i < 16; i++) {
            ((global uchar *)words)[i * LANES + lane] = as_uchar16(four)[i];
        }
        return;
    }
    if (block_bytes == 2) {
        UNROLL
        for (int i = 0; i < 8; i++) {
            ((global ushort *)words)[i * LANES + lane] = as_ushort8(four)[i];
        }
        return;
    }
    UNROLL
    for (int i = 0; i < 4; i++) {
        if (first_word + i >= 4 * piece) {
            words[(first_word + i) * LANES + lane] = four[i];
        }
    }
    global const uchar *extra = source + span_at + extra_at;
    if (piece == 0 && extra_bytes == 2) {
        ((global ushort *)(words + n_words * LANES))[lane] = n_real_blocks > 0 ? *(global const ushort *)extra : 0;
    }
    if (piece == 0 && extra_bytes == 1) {
        ((global uchar *)(words + n_words * LANES))[lane] = n_real_blocks > 0 ? *extra : 0;
    }
}
