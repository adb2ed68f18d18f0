// Repacks weights of any format from GGUF's layout into the one that the matmul kernels read, as a model loads.
//
// A block is taken as 32-bit words, and the one or two extra bytes that are left over. Each group of LANES rows is
// interleaved, block by block:
//
//   [word 0 of each row][word 1 of each row] ... [the extra bytes of each row]
//
// Rows and blocks past the end of the source are padding, and become zeros.
// Constants of the device: LANES.

// Interleaves one block of each of `n_real` rows, which lie `stride` bytes apart. The extra bytes are at `extra_at`.
INLINE void repack_block(global const uchar *source, int stride, int n_real, global uchar *target, int block_bytes,
                         int extra_at) {
    const int n_words = block_bytes / 4;
    const int extra_bytes = block_bytes % 4;
    const int words_at = extra_at ? 0 : extra_bytes;
    global uint *words = (global uint *)target;
    global uchar *extras = (global uchar *)(words + n_words * LANES);
    int done = 0;
    // Four words at a time are transposed in registers, if the group has no padding.
    NO_UNROLL
    for (; n_real >= LANES && done + 4 <= n_words; done += 4) {
        vuint four[4];
        transpose_words(source + words_at + 4 * done, stride, four);
        UNROLL
        for (int i = 0; i < 4; i++) {
            store_lanes(four[i], words + (done + i) * LANES);
        }
    }
    NO_UNROLL
    for (int i = done; i < n_words; i++) {
        NO_UNROLL
        for (int lane = 0; lane < LANES; lane++) {
            words[i * LANES + lane] = lane < n_real ? as_uint(vload4(i, source + lane * stride + words_at)) : 0;
        }
    }
    if (extra_bytes == 2) {
        global ushort *extra_pairs = (global ushort *)extras;
        NO_UNROLL
        for (int lane = 0; lane < LANES; lane++) {
            extra_pairs[lane] = lane < n_real ? as_ushort(vload2(0, source + lane * stride + extra_at)) : 0;
        }
    }
    if (extra_bytes == 1) {
        NO_UNROLL
        for (int lane = 0; lane < LANES; lane++) {
            extras[lane] = lane < n_real ? source[lane * stride + extra_at] : 0;
        }
    }
}

// Interleaves `n_blocks` blocks of one byte from each of LANES rows. There must be a multiple of 16.
INLINE void repack_bytes(global const uchar *source, int stride, global uchar *target, int n_blocks) {
    NO_UNROLL
    for (int done = 0; done < n_blocks; done += 16) {
        vuint four[4];
        transpose_words(source + done, stride, four);
        UNROLL
        for (int i = 0; i < 16; i++) {
            const vuint column = four[i / 4] >> (8 * (i % 4));
            store_lanes(__builtin_convertvector(column, CONCAT(uchar, LANES)), target + (done + i) * LANES);
        }
    }
}

// A task is `blocks_per_task` blocks of one group. A row has `n_blocks` in the source, and `padded_blocks` in the
// target.
TASK void repack(int task, global const uchar *source, int n_rows, int n_blocks, global uchar *target,
                 int padded_blocks, int block_bytes, int extra_at, int blocks_per_task) {
    const int tasks_per_group = padded_blocks / blocks_per_task;
    const int first_row = task / tasks_per_group * LANES;
    const int first_block = task % tasks_per_group * blocks_per_task;
    const bool has_padding = first_row + LANES > n_rows || first_block + blocks_per_task > n_blocks;
    if (block_bytes == 1 && !has_padding) {
        global const uchar *from = source + (size_t)first_row * n_blocks + first_block;
        repack_bytes(from, n_blocks, target + (size_t)task * blocks_per_task * LANES, blocks_per_task);
        return;
    }
    NO_UNROLL
    for (int i = 0; i < blocks_per_task; i++) {
        global const uchar *from = source + ((size_t)first_row * n_blocks + first_block + i) * block_bytes;
        global uchar *to = target + ((size_t)task * blocks_per_task + i) * LANES * block_bytes;
        const int n_real = first_block + i < n_blocks ? n_rows - first_row : 0;
        repack_block(from, n_blocks * block_bytes, n_real, to, block_bytes, extra_at);
    }
}
