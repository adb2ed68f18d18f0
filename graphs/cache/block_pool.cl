// The one kernel between an indexer's projections and its scan. It follows block_key.cl.
//   Each head of a query gets its norm and RoPE, and goes to `queries`, which is [token][head][INDEX_DIM].
//   The last token of a block pools the block's raw keys: their mean gets its norm and the RoPE of the block's first
//   position, and is written to the block's row in the cache.
//   A token inside a block may save the sum so far and those angles in a slot, from which a later batch continues.
//
// THREADS_PER_ROW tasks share a head or a key: a sub-group on a GPU, and one task on a CPU. Raw keys are added in the
// order of their positions, so a block's key does not depend on where batches end.
//
// Constants from Python:
//   BLOCK_SIZE   the positions in a block
//   ROPE_DIMS    the number of a head's values that RoPE applies to
//   INTERLEAVED  1 if RoPE's pairs are neighbours, and 0 if they lie ROPE_DIMS / 2 apart (NeoX)

// A slot is [the sum of raw keys][ROPE_DIMS cosines][ROPE_DIMS signed sines].
#define SLOT_FLOATS (INDEX_DIM + 2 * ROPE_DIMS)

// What one token does with the raw keys. `OpenBlocks.append` writes these.
typedef struct {
    int n_summed;  // It adds up this many of the batch's raw keys, which end with its own. With 0, it does nothing.
    int source;    // This slot has the sum of the block's earlier keys, or else it is -1.
    int target;    // The sum goes to this slot. With -1 the block is finished.
} BlockRow;

// Loads the 16 values from `start` on, of the `size` that `row` has. The others are zeros.
INLINE float16 load_part(global const float *row, int start, const int size) {
    if (size % 16) {
        return load_masked(row, start, size);
    }
    return start < size ? vload16(0, row + start) : 0;
}

INLINE void store_part(float16 values, global float *row, int start, const int size) {
    if (size % 16) {
        store_masked(values, row, start, size);
    } else if (start < size) {
        vstore16(values, 0, row + start);
    }
}

// Loads the values that RoPE pairs with the 16 from `start` on.
INLINE float16 load_partners(global const float *head, int start) {
#if INTERLEAVED
    return load_part(head, start, INDEX_DIM).s1032547698badcfe;
#elif ROPE_DIMS % 32 == 0
    return vload16(0, head + (start + ROPE_DIMS / 2) % ROPE_DIMS);
#else
    float16 partners;
    UNROLL
    for (int lane = 0; lane < 16; lane++) {
        partners[lane] = head[(start + lane + ROPE_DIMS / 2) % ROPE_DIMS];
    }
    return partners;
#endif
}

// Adds a head's values to `sums`, and their partners to `partner_sums`.
INLINE void add_head(float16 *sums, float16 *partner_sums, global const float *head) {
    UNROLL
    for (int part = 0; part < INDEX_PARTS; part++) {
        const int start = index_part_start(part);
        sums[part] += load_part(head, start, INDEX_DIM);
        if (16 * part * THREADS_PER_ROW < ROPE_DIMS) {
            partner_sums[part] += load_partners(head, start);
        }
    }
}

// Replaces the sum of `count` heads by their mean after its RMS norm and RoPE.
INLINE void norm_and_rope(float16 *sums, const float16 *partner_sums, float count, global const float *weight,
                          float epsilon, global const float *angles) {
    float16 squares = 0;
    UNROLL
    for (int part = 0; part < INDEX_PARTS; part++) {
        squares = fma(sums[part], sums[part], squares);
    }
    const float factor = 1 / sqrt(row_reduce_sum(sum16(squares)) / INDEX_DIM + epsilon * count * count);
    UNROLL
    for (int part = 0; part < INDEX_PARTS; part++) {
        const int start = index_part_start(part);
        sums[part] *= factor * load_part(weight, start, INDEX_DIM);
        if (16 * part * THREADS_PER_ROW < ROPE_DIMS) {
            const float16 partners = partner_sums[part] * factor * load_partners(weight, start);
            const float16 cosines = load_part(angles, start, ROPE_DIMS);
            const float16 sines = load_part(angles + ROPE_DIMS, start, ROPE_DIMS);
            sums[part] = IOTA16 < ROPE_DIMS - start ? fma(sums[part], cosines, partners * sines) : sums[part];
        }
    }
}

// `q`, `k`, `rope`, `block_rows` and `slots` have a row for each token. `n_heads` is 0 if no queries are wanted.
// A token's entry of `slots` is its place in the KV cache, `page * page size + offset`.
TASK void store_block_keys(int task, global const int *block_rows, global const int *slots, int n_heads,
                           global const float *q, int q_stride, global const float *q_weight, float q_epsilon,
                           global const float *k, int k_stride, global const float *k_weight, float k_epsilon,
                           global const float *rope, int rope_stride, global float *queries, int queries_stride,
                           global uchar *keys, global float *open_blocks) {
    const size_t token = task / THREADS_PER_ROW / (n_heads + 1);
    const int head = task / THREADS_PER_ROW % (n_heads + 1);
    const bool is_key = head == n_heads;
    // A query's head takes the same steps as a block of one key.
    const BlockRow row = is_key ? ((global const BlockRow *)block_rows)[token] : (BlockRow){1, -1, -1};
    if (!row.n_summed) {
        return;
    }
    const size_t first_token = token + 1 - row.n_summed;
    global const float *first = is_key ? k + first_token * k_stride : q + token * q_stride + head * INDEX_DIM;
    global const float *angles = rope + first_token * rope_stride;

    float16 sums[INDEX_PARTS];
    float16 partner_sums[INDEX_PARTS];
    UNROLL
    for (int part = 0; part < INDEX_PARTS; part++) {
        sums[part] = 0;
        partner_sums[part] = 0;
    }
    if (row.source >= 0) {
        global const float *source = open_blocks + row.source * SLOT_FLOATS;
        add_head(sums, partner_sums, source);
        angles = source + INDEX_DIM;
    }
    NO_UNROLL
    for (int i = 0; i < row.n_summed; i++) {
        add_head(sums, partner_sums, first + i * k_stride);
    }

    if (row.target >= 0) {
        global float *target = open_blocks + row.target * SLOT_FLOATS;
        UNROLL
        for (int part = 0; part < INDEX_PARTS; part++) {
            store_part(sums[part], target, index_part_start(part), INDEX_DIM);
        }
        NO_UNROLL
        for (int i = THREAD_IN_ROW; i < 2 * ROPE_DIMS; i += THREADS_PER_ROW) {
            target[INDEX_DIM + i] = angles[i];
        }
        return;
    }

    norm_and_rope(sums, partner_sums, is_key ? BLOCK_SIZE : 1, is_key ? k_weight : q_weight,
                  is_key ? k_epsilon : q_epsilon, angles);
    if (is_key) {
        write_block_key(sums, keys + (size_t)(slots[token] / BLOCK_SIZE) * INDEX_KEY_BYTES);
        return;
    }
    UNROLL
    for (int part = 0; part < INDEX_PARTS; part++) {
        store_part(sums[part], queries + token * queries_stride + head * INDEX_DIM, index_part_start(part), INDEX_DIM);
    }
}
