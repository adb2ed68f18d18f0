// Decode attention in f32 (flash decoding), for GPUs without XMX matrix units, and for f32 caches.
//
// A row is one query and one head. A work-group takes all rows of one sequence that share a KV head, over one split of
// the keys. It writes an output and a log-sum-exp for each row, and merge.cl joins the splits. A cluster of
// neighbouring lanes reads one key's K or V, 16 values a lane, straight from the cache into registers, where ROWS rows
// use them.
//
// For each BLOCK_N keys there are three steps. Only the scores pass between them, through local memory, so that Q and
// the sums of V never need registers at the same time:
//   1. compute_scores: the clusters share out the keys.
//   2. softmax_step: sub-group n masks row n and takes a step of its online softmax, in base 2.
//   3. accumulate_values: the clusters share out the keys again.
//
// With SPARSE, this is the kernel of the `sparse` path, for prefill too. A work-group then takes up to MAX_ROWS heads
// of one query, and goes through the slots of sparse_slots.cl in place of a range of keys.
//
// Constants from Python:
//   WORK_ITEMS, LANES      the sizes of a work-group and of a sub-group
//   BLOCK_N                the number of keys in a step of softmax
//   ROWS                   the number of rows that are in registers at once
//   MAX_ROWS               the most rows in a work-group
//   HAS_SOFTCAP, HAS_BIAS  whether scores have a softcap, and whether they have a bias or ALiBi
//   HEAD_V                 the head size of V
//   PADDED_K, PADDED_V     the head sizes, rounded up to 16

// The numbers of 16-value vectors in a row.
#define K_VECTORS (PADDED_K / 16)
#define V_VECTORS (PADDED_V / 16)
#define CLUSTER_SIZE (K_VECTORS <= 4 && V_VECTORS <= 4 ? 4 : 8)
#define N_CLUSTERS (WORK_ITEMS / CLUSTER_SIZE)
#define PADDED_ROWS ROUND_UP(MAX_ROWS, ROWS)

// The `n_keys` keys from `start` on, in the paged cache.
typedef struct {
    Pool pool;
    global const int *pages;
    int kv_head;
    int start;
    int n_keys;
    // With SPARSE, these are the slots' keys. A hidden slot has the stand-in, made negative by flipping its bits.
    local const int *slot_keys;
} KeyBlock;

INLINE int key_in_block(KeyBlock block, int j) {
    return SPARSE ? block.slot_keys[j] : block.start + j;
}

INLINE KeyRows rows_of_key(KeyBlock block, int j) {
    const int key = key_in_block(block, j);
    return rows_at(block.pool, block.pages, block.kv_head, SPARSE ? max(key, ~key) : key);
}

// Returns 0, as the start of a loop over a row's vectors. The compiler would unroll a long loop in spite of NO_UNROLL,
// and spill registers, so for a long one it is a zero that the compiler cannot see through.
INLINE int loop_start(KeyBlock block, const int n_vectors) {
    return n_vectors > 2 * CLUSTER_SIZE ? OPAQUE_ZERO(block.pool.page_shift) : 0;
}

// Step 1, for ROWS rows. `scores` is [row][key].
INLINE void compute_scores(KeyBlock block, global const float *const *q_rows, local float scores[][BLOCK_N]) {
    NO_UNROLL
    for (int first = loop_start(block, K_VECTORS); first < K_VECTORS; first += CLUSTER_SIZE) {
        // A lane past the row's end reads the last vector again, and multiplies it by zeros.
        const int member = LOCAL_ID % CLUSTER_SIZE;
        const int vector = min(first + member, K_VECTORS - 1);
        float16 q[ROWS];
        UNROLL
        for (int r = 0; r < ROWS; r++) {
            q[r] = first + member < K_VECTORS ? vload16(vector, q_rows[r]) : 0;
        }
        NO_UNROLL
        for (int first_key = 0; first_key < block.n_keys; first_key += N_CLUSTERS) {
            const int j = first_key + LOCAL_ID / CLUSTER_SIZE;
            const float16 k = read_k(rows_of_key(block, min(j, block.n_keys - 1)), vector);
            UNROLL
            for (int r = 0; r < ROWS; r++) {
                float qk = 0;
                UNROLL
                for (int i = 0; i < 16; i++) {
                    qk = fma(q[r][i], k[i], qk);
                }
                qk = cluster_sum(qk, CLUSTER_SIZE);
                if (member == 0) {
                    scores[r][j] = first ? scores[r][j] + qk : qk;
                }
            }
        }
    }
}

// A sub-group's row and its softmax state. The lanes' `row_sum`s are added up at the end.
typedef struct {
    int query;
    int head;
    KeyRange visible;
    float row_max;
    float row_sum;
} Row;

// Step 2. Turns one row's products into weights, in place, and writes the factor for its accumulator to `rescale_out`.
INLINE void softmax_step(Row *row, KeyBlock block, ScoreRules rules, Segment segment, float score_scale,
                         local float *scores, local float *rescale_out) {
    float new_max = row->row_max;
    for (int j = LANE; j < block.n_keys; j += LANES) {
        const int key = key_in_block(block, j);
        float score = scores[j] * score_scale;
        if (HAS_SOFTCAP) {
            score = rules.softcap * tanh(score / rules.softcap);
        }
        if (key >= row->visible.first && key < row->visible.end) {
            const float bias = HAS_BIAS ? score_bias(rules, segment, row->query, row->head, key) : 0;
            score = (score + bias) * LOG2_E;
        } else {
            score = -INFINITY;
        }
        scores[j] = score;
        new_max = fmax(new_max, score);
    }
    new_max = sub_group_reduce_max(new_max);
    const float rescale = native_exp2(row->row_max - new_max);
    row->row_max = new_max;
    row->row_sum *= rescale;
    if (LANE == 0) {
        *rescale_out = rescale;
    }
    for (int j = LANE; j < block.n_keys; j += LANES) {
        const float weight = native_exp2(scores[j] - new_max);
        scores[j] = weight;
        row->row_sum += weight;
    }
}

// Step 3, for ROWS rows. Each cluster sums over its own keys. The clusters' sums then meet in `partial`, where one
// work-item adds up each channel.
INLINE void accumulate_values(KeyBlock block, local const float weights[][BLOCK_N], local const float *rescale,
                              local float partial[][16 * CLUSTER_SIZE], local float acc[][PADDED_V]) {
    NO_UNROLL
    for (int first = loop_start(block, V_VECTORS); first < V_VECTORS; first += CLUSTER_SIZE) {
        float16 pv[ROWS];
        UNROLL
        for (int r = 0; r < ROWS; r++) {
            pv[r] = 0;
        }
        NO_UNROLL
        for (int j = LOCAL_ID / CLUSTER_SIZE; j < block.n_keys; j += N_CLUSTERS) {
            const float16 v = read_v(rows_of_key(block, j), min(first + LOCAL_ID % CLUSTER_SIZE, V_VECTORS - 1));
            UNROLL
            for (int r = 0; r < ROWS; r++) {
                pv[r] = fma(v, (float16)weights[r][j], pv[r]);
            }
        }
        UNROLL
        for (int r = 0; r < ROWS; r++) {
            vstore16(pv[r], LOCAL_ID % CLUSTER_SIZE, partial[LOCAL_ID / CLUSTER_SIZE]);
            BARRIER;
            if (LOCAL_ID < 16 * min(CLUSTER_SIZE, V_VECTORS - first)) {
                float sum = acc[r][16 * first + LOCAL_ID] * rescale[r];
                for (int cluster = 0; cluster < N_CLUSTERS; cluster++) {
                    sum += partial[cluster][LOCAL_ID];
                }
                acc[r][16 * first + LOCAL_ID] = sum;
            }
            BARRIER;
        }
    }
}

WORK_GROUP_SIZE(WORK_ITEMS)
#if SPARSE
kernel void attention_sparse_gpu(POOL_PARAMETERS, CALL_PARAMETERS, BLOCK_PARAMETERS, RESULT_PARAMETERS,
                                 LAUNCH_PARAMETERS, QUERY_TASK_PARAMETERS) {
#else
kernel void attention_split_gpu(POOL_PARAMETERS, CALL_PARAMETERS, RESULT_PARAMETERS, LAUNCH_PARAMETERS) {
#endif
    local float scores[PADDED_ROWS][BLOCK_N];
    local float acc[PADDED_ROWS][PADDED_V];
    local float rescale[PADDED_ROWS];
    local float partial[N_CLUSTERS][16 * CLUSTER_SIZE] ALIGNED;
    const ScoreRules rules = {causal, window, has_bias, has_alibi, softcap, biases, slopes};
    const Results results = {out, out_stride, lse, n_tokens, n_heads};
    const int gqa_ratio = n_heads / n_kv_heads;
#if SPARSE
    local int slot_keys[BLOCK_N];
    local ChosenEnds chosen_ends;
    const uint task = query_task(task_share);
    const Work work = find_query_work(task / n_row_blocks, n_splits, has_first_split, n_tokens);
    if (work.kv_head >= n_kv_heads) {
        return;
    }
    const Segment segment = segment_of_query(segments, n_segments, work, n_splits);
    const ChosenKeys chosen = find_chosen_keys(blocks + (size_t)work.unit * n_blocks, n_blocks, block_size,
                                               visible_keys(rules, segment, 0), &chosen_ends);
    const KeyRange keys = slots_of_launch(chosen, launch, n_launches, work.split, n_splits, N_CLUSTERS);
    const int first_row = task % n_row_blocks * MAX_ROWS;
    const int n_rows = min(gqa_ratio - first_row, MAX_ROWS);
#else
    local const int *slot_keys = 0;
    const Work work = find_work(get_group_id(0), n_splits, has_first_split, n_kv_heads);
    const Segment segment = segment_of_split(segments, n_segments, work.unit, work.split, n_splits);
    const KeyRange all_keys = {segment.first_key, segment.length};
    const KeyRange keys = keys_of_launch(all_keys, launch, n_launches, work.split, n_splits, N_CLUSTERS);
    const int first_row = 0;
    const int n_rows = segment.n_rows * gqa_ratio;
#endif
    const int first_head = work.kv_head * gqa_ratio + first_row;

    // Sub-group n has the softmax and the result of row n.
    const int query = SUB_GROUP / gqa_ratio;
    const int head = first_head + SUB_GROUP % gqa_ratio;
    Row row = {query, head, visible_keys(rules, segment, query), NO_SCORE, 0};
    for (int i = LOCAL_ID; i < ROUND_UP(n_rows, ROWS) * PADDED_V; i += WORK_ITEMS) {
        acc[i / PADDED_V][i % PADDED_V] = 0;
    }

    NO_UNROLL
    for (int start = keys.first; start < keys.end; start += BLOCK_N) {
        const KeyBlock block = {THE_POOL, pages + segment.pages_offset,   work.kv_head,
                                start,    min(BLOCK_N, keys.end - start), slot_keys};
#if SPARSE
        NO_UNROLL
        for (int j = LOCAL_ID; j < block.n_keys; j += WORK_ITEMS) {
            const int key = key_of_slot(chosen, start + j);
            slot_keys[j] = are_hidden(chosen, key, 1) ? ~chosen.stand_in : key;
        }
        BARRIER;
#endif
        NO_UNROLL
        for (int first = 0; first < n_rows; first += ROWS) {
            global const float *q_rows[ROWS];
            UNROLL
            for (int r = 0; r < ROWS; r++) {
                const int number = min(first + r, n_rows - 1);  // Spare rows repeat the last one.
                const size_t token = segment.first_row + number / gqa_ratio;
                q_rows[r] = queries + (token * n_heads + first_head + number % gqa_ratio) * PADDED_K;
            }
            compute_scores(block, q_rows, scores + first);
        }
        BARRIER;
        if (SUB_GROUP < n_rows) {
            softmax_step(&row, block, rules, segment, score_scale, scores[SUB_GROUP], rescale + SUB_GROUP);
        }
        BARRIER;
        NO_UNROLL
        for (int first = 0; first < n_rows; first += ROWS) {
            accumulate_values(block, scores + first, rescale + first, partial, acc + first);
        }
    }

    const int token = segment.first_row + query;
    const float row_sum = sub_group_reduce_add(row.row_sum);
    const float earlier = SUB_GROUP < n_rows ? earlier_lse(results, launch, work.split, token, head) : 0;
    const Normalizer normalizer = join_launches(row.row_max, row_sum, earlier);
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    if (SUB_GROUP >= n_rows) {
        return;
    }
    global float *result = result_row(results, work.split, token, head);
    for (int channel = LANE; channel < HEAD_V; channel += LANES) {
        const float added = acc[SUB_GROUP][channel] * normalizer.acc_factor;
        const float kept = launch ? result[channel] * normalizer.earlier_factor : 0;
        result[channel] = added + kept;
    }
    if (LANE == 0) {
        *result_lse(results, work.split, token, head) = normalizer.lse;
    }
}
