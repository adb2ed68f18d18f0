// Interleaves LANES rows of blocks, whatever their format. A task is one block of those rows. Padding is zeros.
TASK void repack(int task, global const uchar *source, int n_rows, int n_blocks, global uchar *target, int padded_blocks,
                 int block_bytes, int head_at) {
    int first_row = task / padded_blocks * LANES, block = task % padded_blocks;
    int n_words = block_bytes / 4, head_bytes = block_bytes % 4, words_at = head_at ? 0 : head_bytes;
    global uint *words = (global uint *)(target + (size_t)task * LANES * block_bytes);
    global uchar *heads = (global uchar *)(words + n_words * LANES);
    ROLLED for (int lane = 0; lane < LANES; lane++) {
        bool real = first_row + lane < n_rows && block < n_blocks;
        global const uchar *from = source + ((size_t)(first_row + lane) * n_blocks + block) * block_bytes;
        ROLLED for (int i = 0; i < n_words; i++) words[i * LANES + lane] = real ? as_uint(vload4(i, from + words_at)) : 0;
        ROLLED for (int i = 0; i < head_bytes; i++) heads[lane * head_bytes + i] = real ? from[head_at + i] : 0;
    }
}
