// Scores blocks on a GPU. A sub-group takes one split of the blocks for one group of rows (see batch.cl).
//
// Each lane has GROUPS blocks of a tile, and gets their products with eight heads at a time, so the sum over heads
// stays within the lane. With XMX the keys stay in registers, as B, while the rows pass by as A. The sub-groups of a
// work-group share those rows in L1. Without XMX, each slice of a key is read again for every eight heads.
//
// Constants from Python: GROUPS, SUB_GROUPS in a work-group, and XMX.
#define GROUP_ITEMS (SUB_GROUPS * LANES)
#define TILE_BLOCKS (GROUPS * LANES)
// A turn takes one row's tiles of heads, or one tile that two rows share.
#define ROWS_PER_TURN (PADDED_HEADS == 4 ? 2 : 1)
#define TILES_PER_TURN (ROWS_PER_TURN * PADDED_HEADS / 8)

#if XMX
typedef struct {
    int8 slices[SLICES];
} Key;

INLINE void load_key(global const uchar *row, Key *key) {
    ON_GPU_REPEAT(slice, SLICES, key->slices[slice] = vload8(slice, (global const int *)row));
}

INLINE void multiply(const Key *keys, global const QueryTile *queries, float8 *products) {
    int8 sums[GROUPS];
    ON_GPU_REPEAT(group, GROUPS, sums[group] = 0);
    ON_GPU_REPEAT(slice, SLICES, {
        const xmx_a_t heads = load_global_a((global const ushort *)queries->words[slice]);
        ON_GPU_REPEAT(group, GROUPS, sums[group] = byte_matrix_mad(heads, keys[group].slices[slice], sums[group]));
    });
    ON_GPU_REPEAT(group, GROUPS, products[group] = convert_float8(max(sums[group], 0)));
}
#else
typedef global const uchar *Key;

INLINE void load_key(global const uchar *row, Key *key) {
    *key = row;
}

#if INDEX_QUANTIZED
typedef int sum_t;
#define add_products dot4
#else
typedef float sum_t;
#define add_products(sum, a, b) fma(as_float(a), as_float(b), sum)
#endif

INLINE sum_t add_slice(sum_t sum, int8 key, int8 query) {
    ON_GPU_REPEAT(word, 8, sum = add_products(sum, key[word % 8], query[word % 8]));
    return sum;
}

INLINE void multiply(const Key *keys, global const QueryTile *queries, float8 *products) {
    sum_t sums[8] = {0};
    NO_UNROLL
    for (int slice = 0; slice < SLICES; slice++) {
        const int8 key = vload8(slice, (global const int *)keys[0]);
        ON_GPU_REPEAT(head, 8, sums[head] = add_slice(sums[head], key, vload8(head, queries->words[slice][0])));
    }
    ON_GPU_REPEAT(head, 8, products[0][head % 8] = max(sums[head], (sum_t)0));
}
#endif

// Adds four heads' scores to `total`, in the order in which a CPU adds them.
INLINE float add_heads(float total, float4 products, float4 scales) {
    total = fma(products.x, scales.x, total);
    total = fma(products.y, scales.y, total);
    total = fma(products.z, scales.z, total);
    return fma(products.w, scales.w, total);
}

// Scores one tile of blocks for the rows from `first_row` to `end_row`. `out` is where the first row's scores go.
INLINE void score_tile(BlockKeys sequence, int first_block, global const QueryTile *tiles, int first_row, int end_row,
                       global float *out, int out_stride) {
    Key keys[GROUPS];
    float key_scales[GROUPS];
    ON_GPU_REPEAT(group, GROUPS, {
        global const uchar *key = key_of_block(sequence, first_block + group * LANES + LANE);
        load_key(key, &keys[group]);
        key_scales[group] = scale_of_key(key);
    });
    NO_UNROLL
    for (int row = first_row & -ROWS_PER_TURN; row < end_row; row += ROWS_PER_TURN) {
        float totals[ROWS_PER_TURN][GROUPS] = {0};
        global const QueryTile *queries = tiles + (uint)row * PADDED_HEADS / 8;
#if XMX && ON_GPU
        UNROLL
#else
        NO_UNROLL
#endif
        for (int i = 0; i < TILES_PER_TURN; i++) {
            float8 products[GROUPS];
            multiply(keys, queries + i, products);
            const float8 scales = vload8(0, queries[i].scales);
            ON_GPU_REPEAT(group, GROUPS, {
                totals[0][group] = add_heads(totals[0][group], products[group].lo, scales.lo);
                float *last = &totals[ROWS_PER_TURN - 1][group];
                *last = add_heads(*last, products[group].hi, scales.hi);
            });
        }
        ON_GPU_REPEAT(i, ROWS_PER_TURN, {
            if (ROWS_PER_TURN == 1 || (row + i >= first_row && row + i < end_row)) {
                global float *row_out = out + (row + i - first_row) * out_stride + LANE;
                ON_GPU_REPEAT(group, GROUPS, row_out[group * LANES] = fabs(totals[i][group] * key_scales[group]));
            }
        });
    }
}

WORK_GROUP_SIZE(GROUP_ITEMS)
kernel void index_scan_gpu(CHUNK_PARAMETERS, SCAN_PARAMETERS) {
    const uint task = get_group_id(0) * SUB_GROUPS + SUB_GROUP;
    const int group_start = first_row + task / n_splits * task_rows;
    const int group_end = min(group_start + task_rows, end_row);
    NO_UNROLL
    for (int run_start = group_start; run_start < group_end;) {
        const RowRun run = run_from(segments, n_segments, run_start, group_end);
        const int n_blocks = blocks_to_score(run, block_shift, budget);
        const BlockKeys sequence = {keys, pages + run.pages_offset, page_bytes, page_shift, n_blocks};
        global float *out = scores + (size_t)(run_start - first_row) * scores_stride;
        NO_UNROLL
        for (int block = task % n_splits * TILE_BLOCKS; block < n_blocks; block += n_splits * TILE_BLOCKS) {
            score_tile(sequence, block, (global const QueryTile *)tiles, run_start, run.end_row, out + block,
                       scores_stride);
        }
        run_start = run.end_row;
    }
}
