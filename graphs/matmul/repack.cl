// Interleaves LANES rows of blocks, whatever their format. A task is `span` blocks of those rows. Padding is zeros.
INLINE void repack_block(global const uchar *from, int stride, int n_real, global uchar *to, int block_bytes, int extra_at) {
    const int n_words = block_bytes / 4, extra_bytes = block_bytes % 4, words_at = extra_at ? 0 : extra_bytes;
    global uint *words = (global uint *)to;
    global uchar *heads = (global uchar *)(words + n_words * LANES);
    int done = 0;
#if !GPU_FAMILY
    NO_UNROLL for (; n_real >= LANES && done + 4 <= n_words; done += 4) {
        vuint four[4];
        transpose_words(from + words_at + 4 * done, stride, four);
        UNROLL for (int i = 0; i < 4; i++) store_lanes(four[i], words + (done + i) * LANES);
    }
#endif
    NO_UNROLL for (int i = done; i < n_words; i++)
        NO_UNROLL for (int lane = 0; lane < LANES; lane++) words[i * LANES + lane] = lane < n_real ? as_uint(vload4(i, from + lane * stride + words_at)) : 0;
    if (extra_bytes == 2)
        NO_UNROLL for (int lane = 0; lane < LANES; lane++) ((global ushort *)heads)[lane] = lane < n_real ? as_ushort(vload2(0, from + lane * stride + extra_at)) : 0;
    if (extra_bytes == 1) NO_UNROLL for (int lane = 0; lane < LANES; lane++) heads[lane] = lane < n_real ? from[lane * stride + extra_at] : 0;
}

TASK void repack(int task, global const uchar *source, int n_rows, int n_blocks, global uchar *target, int padded_blocks,
                 int block_bytes, int extra_at, int span) {
    const int first_row = task / (padded_blocks / span) * LANES, first = task % (padded_blocks / span) * span;
    NO_UNROLL for (int i = 0; i < span; i++)
        repack_block(source + ((size_t)first_row * n_blocks + first + i) * block_bytes, n_blocks * block_bytes, first + i < n_blocks ? n_rows - first_row : 0,
                     target + ((size_t)task * span + i) * LANES * block_bytes, block_bytes, extra_at);
}
