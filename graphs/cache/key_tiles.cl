// How a sub-group reads the cache, a key to a lane. A strip is the 16 keys from a multiple of 16 on: they share a page,
// and their rows follow one another. A run is 32 values of a row, and sub_blocks.cl reads it.
#if ON_GPU && !defined(cl_intel_subgroup_2d_block_io)  // a compiler that is older than the chip's profile
#undef BLOCK_2D
#define BLOCK_2D 0
#endif
typedef struct { KeyRows rows; int key; } KeyTile;

// `strip_at` is the same for the whole sub-group, and the lane wants key `strip_at + key`. A slot outside `first` to
// `end` may hold anything, so the nearest real key stands in for it.
INLINE KeyTile find_key_tile(Pool pool, global const int *pages, int head, int strip_at, int key, int first, int end) {
    const int origin = clamp(strip_at, first, end - 1) & ~15;
    return (KeyTile){rows_at(pool, pages, head, origin), clamp(strip_at + key, first, end - 1) - origin};
}

// Eight words from `word` on of each of a strip's rows, a row to a lane. Words past a row's end are zero.
// cl_intel_subgroup_2d_block_io wants 16 lanes, `rows` aligned to 64 bytes, and rows of 64 bytes or more in steps of 16.
#define SUITS_2D(row_bytes) (BLOCK_2D && LANES == 16 && (row_bytes) >= 64 && (row_bytes) % 16 == 0 && (K_ROW_BYTES + V_ROW_BYTES) % 4 == 0)
INLINE uint8 read_transposed(global uchar *rows, const int row_bytes, int word) {
    uint words[8];
#if ON_GPU && BLOCK_2D
    intel_sub_group_2d_block_read_transpose_32b_16r8x1c(rows, row_bytes, 16, row_bytes, (int2)(word, 0), words);
#else
    UNROLL for (int i = 0; i < 8; i++) words[i] = 4 * (word + i) < row_bytes ? ((global const uint *)(rows + LANE * row_bytes))[word + i] : 0;
#endif
    return (uint8)(words[0], words[1], words[2], words[3], words[4], words[5], words[6], words[7]);
}

// Asks for PREFETCHED bytes, which must be aligned to four. The twin reads the last, so that checks see the range.
#define PREFETCHED (32 * LANES)
INLINE void prefetch_block(global const uchar *at) {
#if ON_GPU && BLOCK_2D && defined(cl_intel_subgroup_buffer_prefetch)
    intel_sub_group_block_prefetch_ui8((global const uint *)at);
#elif !ON_GPU
    ((volatile global const uint *)at)[7 * LANES + LANE];
#endif
}

// One sub-group's share of a strip's K or V.
INLINE void prefetch_rows(global const uchar *rows, const int row_bytes, int share, const int n_shares) {
    if (!BLOCK_2D || 16 * row_bytes < PREFETCHED) return;
    UNROLL for (int at = 0; at < 16 * row_bytes; at += n_shares * PREFETCHED)
        prefetch_block(rows + min(at + share * PREFETCHED, 16 * row_bytes - PREFETCHED));
}
