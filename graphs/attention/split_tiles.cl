// How the decode attention kernel on XMX, split_xmx.cl, divides its work, and how it finds its keys in the cache.
//
// A row is one query and one head. A work-group is one or more row groups, which are GROUP_SIZE sub-groups that have
// GROUP_ROWS rows. They go through the same keys in step, BLOCK_N at a time, so memory delivers each key once. A tile
// is 16 keys, which lie in one page.
//
// Constants from Python:
//   LANES        the size of a sub-group
//   ROW_GROUPS   the number of row groups in a work-group
//   GROUP_SIZE   the number of sub-groups in a row group, a power of two
//   GROUP_ROWS   the number of rows in a row group, a multiple of 4 up to LANES
//   BLOCK_N      the number of keys in a step of softmax, 128 or 16 * LANES
//   SPARSE       1 if the keys are a query's chosen blocks, and 0 if they are a range
//   k_..., v_... the cache's formats

#define BF16_BITS 0xffff0000u  // These bits of an f32 are a BF16 number.
#define TILES (BLOCK_N / 16)
#define TILES_IN_CENTRED_PAGE (CENTRED_PAGE_SIZE / 16)
#define IS_CENTRED (k_CENTRED || v_CENTRED)
#define V_HAS_SCALES (v_CODE_BITS && !v_CENTRED)

// Gives each lane one of the LANES halves from `halves` on, which must be aligned to four bytes.
INLINE float read_halves(global const half *halves) {
    return as_half(intel_sub_group_block_read_us((global const ushort *)halves));
}

// These two reduce over each cluster of TILES neighbouring lanes.
INLINE float max_over_tiles(float x) {
    return TILES == LANES ? sub_group_reduce_max(x) : cluster_max(x, TILES);
}

INLINE float sum_over_tiles(float x) {
    return TILES == LANES ? sub_group_reduce_add(x) : cluster_sum(x, TILES);
}

// A lane's key in step 1 is row number `key` from `rows` on. Only a centred type has steps.
typedef struct {
    KeyRows rows;
    int key;
    float k_step;
    float v_step;
    bool is_hidden;  // No row sees this key. Only the sparse kernel masks keys this early.
} LaneKey;

// With SPARSE, sparse_tiles.cl takes the place of the rest of this file.
#if !SPARSE
// Blocks start at a multiple of this, so that the same lanes always share a page's centre.
#define BLOCK_ALIGNMENT (IS_CENTRED ? CENTRED_PAGE_SIZE : 16)

typedef struct {
    global uchar *lane_head;  // Where the KV head starts in the page of tile `LANE % TILES`.
    int page_shift;
    int start;      // The block's first key.
    KeyRange keys;  // The work-group's keys. A slot outside this range may hold anything.
} KeyBlock;

// Looks up the pages of all tiles of a block at once, one in each lane. A tile past the last key gets that key's page.
INLINE KeyBlock find_key_block(Pool pool, global const int *pages, int kv_head, int start, KeyRange keys) {
    if (IS_CENTRED) {
        pool.page_shift = 31 - clz(CENTRED_PAGE_SIZE);  // This lets the compiler fold the offsets in a page.
    }
    const uint position = min(start + 16 * (LANE & (TILES - 1)), keys.end - 1);
    return (KeyBlock){head_in_page(pool, pages[position >> pool.page_shift], kv_head), pool.page_shift, start, keys};
}

// Returns the rows of a tile's first key. All lanes must ask for the same tile.
INLINE KeyRows rows_of_tile(KeyBlock block, int tile) {
    global uchar *head = (global uchar *)sub_group_broadcast((ulong)block.lane_head, tile);
    return rows_in_head(head, block.page_shift, 16 * tile + (IS_CENTRED ? 0 : block.start));
}

// Says whether a slot of the block holds one of the work-group's keys. One before the range wraps around to a huge
// number, so one comparison tests both ends.
INLINE bool holds_key(KeyBlock block, int slot) {
    return (uint)(block.start - block.keys.first + slot) < (uint)(block.keys.end - block.keys.first);
}

// Returns the key whose bias the kernel's key number `key` gets.
INLINE int biased_key(KeyBlock block, int key) {
    return key;
}

// Finds this lane's key among the LANES from slot `first` of the block on.
INLINE LaneKey find_lane_key(KeyBlock block, int first, int zero) {
    const int first_in_tile = LANES == 16 ? 0 : first & 15;
    const KeyRows rows = rows_of_tile(block, first >> 4);
    // Reading V's scales, if it has any, prefetches V. Then it is K's later sub-blocks that would wait for memory.
    if (!V_HAS_SCALES) {
        prefetch_rows(rows.v, V_ROW_BYTES, 0, 1);
    } else if (k_tile_SUB_BLOCKS > SUB_BLOCKS_AT_ONCE) {
        prefetch_rows(rows.k, K_ROW_BYTES, 0, 1);
    }
    const float k_step = k_CENTRED ? read_halves(rows.k_centring.step + first_in_tile) : 0;
    const float v_step = v_CENTRED ? read_halves(rows.v_centring.step + first_in_tile) : 0;
    return (LaneKey){rows, first_in_tile + LANE + zero, k_step, v_step, false};
}
#endif
