// What the kernels of the `sparse` path share: the table of chosen blocks, and how a task finds its part of it. This
// file has no kernel, and follows call.cl.
//
// Block b is the keys from b * block_size up to the next block. A query sees a key if it has chosen the key's block and
// `visible_keys` allows it. Nothing else of a block may be read: its page may be evicted, or lie past the page table.

// `blocks` is [token][n_blocks]. A query's blocks are distinct, and come in any order. A negative number is no block.
#define BLOCK_PARAMETERS global const int *blocks, int n_blocks, int block_size

// Returns the sequence that has the batch's row `token`.
INLINE int sequence_of_token(global const uchar *segments, int n_segments, int token) {
    int first = 0;
    NO_UNROLL
    for (int end = n_segments; end - first > 1;) {
        const int middle = (first + end) / 2;
        if (segment_at(segments, middle).first_row <= token) {
            first = middle;
        } else {
            end = middle;
        }
    }
    return first;
}

// Returns the columns of a query's row of `blocks` that fall to a split. Shares meet at multiples of `step`. The extra
// split, of the first keys, looks through all columns.
INLINE KeyRange columns_of_split(int n_blocks, int split, int n_splits, int step) {
    const KeyRange all = {0, n_blocks};
    return split == n_splits ? all : share_of_keys(all, split, n_splits, step);
}

// Returns the keys of `block` that are `visible`. The range is empty, and may be reversed, if there are none.
INLINE KeyRange keys_of_chosen_block(int block, int block_size, KeyRange visible) {
    const int first = max(block, -1) * block_size;
    return intersect((KeyRange){first, first + block_size}, visible);
}
