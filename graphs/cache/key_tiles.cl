// How a GPU's sub-group finds, loads and prefetches 16 keys of the KV cache at once, one key for each lane.
// This is a header of the GPU's attention kernels, and follows pool.cl.
//
// A key tile is the 16 keys from a multiple of 16 on. Page sizes are multiples of 16, so a tile lies in one page, and
// its rows follow one another in memory. sub_blocks.cl dequantizes those rows.
//
// Constants from Python:
//   BLOCK_2D                  1 if the chip has 2D block loads and block prefetches
//   K_ROW_BYTES, V_ROW_BYTES  the distance from one token's row to the next one's
//   ON_GPU                    0 if the CPU device runs this code, with an emulation of each Intel instruction
//   LANES                     the width of a sub-group

// The compiler may be older than the chip, and lack the extension.
#if ON_GPU && !defined(cl_intel_subgroup_2d_block_io)
#undef BLOCK_2D
#define BLOCK_2D 0
#endif

typedef struct {
    KeyRows rows;  // These are the rows of the tile's first key.
    int key;       // This is the index of the lane's key in the tile.
} KeyTile;

// Finds the key at position `tile_start + key`. All lanes pass the same `tile_start`, which is a multiple of 16.
// A slot outside the range from `first` to `end` may hold anything, so the nearest real key stands in for it.
INLINE KeyTile find_key_tile(Pool pool, global const int *pages, int head, int tile_start, int key, int first,
                             int end) {
    const int real_start = clamp(tile_start, first, end - 1) & ~15;
    return (KeyTile){rows_at(pool, pages, head, real_start), clamp(tile_start + key, first, end - 1) - real_start};
}

// cl_intel_subgroup_2d_block_io needs 16 lanes, rows of 64 bytes or more in steps of 16, and a tile that is aligned to
// 64 bytes. A page has 16 tokens or more, so the last holds if a token's bytes are a multiple of 4.
INLINE bool can_read_transposed(const int row_bytes) {
    const bool is_aligned = (K_ROW_BYTES + V_ROW_BYTES) % 4 == 0;
    return BLOCK_2D && LANES == 16 && row_bytes >= 64 && row_bytes % 16 == 0 && is_aligned;
}

// Gives lane i the eight 32-bit words from `word` on of the tile's row i. Words past the end of a row are zero.
INLINE uint8 read_transposed(global uchar *rows, const int row_bytes, int word) {
    uint words[8];
#if ON_GPU && BLOCK_2D
    intel_sub_group_2d_block_read_transpose_32b_16r8x1c(rows, row_bytes, 16, row_bytes, (int2)(word, 0), words);
#else
    global const uint *row = (global const uint *)(rows + LANE * row_bytes);
    UNROLL
    for (int i = 0; i < 8; i++) {
        words[i] = 4 * (word + i) < row_bytes ? row[word + i] : 0;
    }
#endif
    return (uint8)(words[0], words[1], words[2], words[3], words[4], words[5], words[6], words[7]);
}

#define BLOCK_PREFETCH_BYTES (32 * LANES)

// Prefetches BLOCK_PREFETCH_BYTES from `address`, which must be aligned to four bytes.
// The emulation reads the last words of that range, so that a bounds checker sees how far it reaches.
INLINE void prefetch_block(global const uchar *address) {
#if ON_GPU && BLOCK_2D && defined(cl_intel_subgroup_buffer_prefetch)
    intel_sub_group_block_prefetch_ui8((global const uint *)address);
#elif !ON_GPU
    ((volatile global const uint *)address)[7 * LANES + LANE];
#endif
}

// Prefetches a tile's K or V. `n_parts` sub-groups take its blocks in turn, and this one is number `part`.
INLINE void prefetch_rows(global const uchar *rows, const int row_bytes, int part, const int n_parts) {
    const int tile_bytes = 16 * row_bytes;
    if (!BLOCK_2D || tile_bytes < BLOCK_PREFETCH_BYTES) {
        return;
    }
    UNROLL
    for (int offset = 0; offset < tile_bytes; offset += n_parts * BLOCK_PREFETCH_BYTES) {
        prefetch_block(rows + min(offset + part * BLOCK_PREFETCH_BYTES, tile_bytes - BLOCK_PREFETCH_BYTES));
    }
}
