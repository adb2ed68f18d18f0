// Decode attention for CPUs (flash decoding). The kernel is `attention_split`, at the end.
//
// A row is one query and one head. A task is all rows of one sequence that share a KV head, over one split of the keys.
// It writes an output and a log-sum-exp for each row, and merge.cl joins the splits. There are too few rows to fill a
// vector's lanes, so K and V go from the cache straight into registers, where a tile of ROWS rows uses them.
//
// For each BLOCK_N keys, which lie together in one page, and each tile of rows:
//   1. compute_scores, in split_keys_cpu.cl, multiplies the `Queries` by K.
//   2. softmax_step masks the scores and takes a step of online softmax, in base 2.
//   3. accumulate_values, in split_values_cpu.cl, adds the weights times V to the `Accumulator`.
// A centred cache type (kv4, kv3, kv2) stores each row as levels, times the row's step, plus the mean of its page.
// Steps 1 and 3 multiply only the levels, and the two `apply_..._centring` functions account for the rest.
//
// Constants from Python:
//   ROWS                   the number of rows in a tile
//   MAX_TILES              the most tiles in a task
//   BLOCK_N                the number of keys in a step of softmax
//   HEAD_V, PADDED_V       the head size of V, and the same rounded up to 16
//   k_CENTRED, v_CENTRED   whether K and V have a centred type

// ROWS rows and their softmax state.
typedef struct {
    Queries q;
    Accumulator acc;
    float16 row_sum[ROWS];  // Its 16 lanes are added up at the end.
    float row_max[ROWS];
    int query[ROWS];
    int head[ROWS];
    KeyRange visible[ROWS];
} RowTile;

// Returns zeros if the visible scores are all finite, and otherwise a NaN. A key that has overflowed its cache type has
// no finite score, and exp2_16 would turn that into a plausible weight.
INLINE float16 nan_unless_finite(const float *scores, KeyRange visible) {
    float16 zeros = 0;
    if (visible.end - visible.first == BLOCK_N) {
        UNROLL
        for (int i = 0; i < BLOCK_N / 16; i++) {
            zeros += 0 * vload16(i, scores);
        }
    } else {
        NO_UNROLL
        for (int i = 0; i < BLOCK_N / 16; i++) {
            const int16 keys = IOTA16 + 16 * i;
            zeros += keys >= visible.first && keys < visible.end ? 0 * vload16(i, scores) : 0;
        }
    }
    return zeros;
}

// Applies softcap, biases and the mask to the scores of row `r`. `visible` counts from the block's first key, `start`.
INLINE void apply_rules(const RowTile *tile, int r, ScoreRules rules, Segment segment, int start, KeyRange visible,
                        float *scores) {
    if (rules.softcap != 0) {
        NO_UNROLL
        for (int i = 0; i < BLOCK_N / 16; i++) {
            vstore16(softcap16(vload16(i, scores), rules.softcap * LOG2_E), i, scores);
        }
    }
    if (rules.has_bias || rules.has_alibi) {
        NO_UNROLL
        for (int j = visible.first; j < visible.end; j++) {
            scores[j] += LOG2_E * score_bias(rules, segment, tile->query[r], tile->head[r], start + j);
        }
    }
    if (visible.end - visible.first < BLOCK_N) {
        NO_UNROLL
        for (int i = 0; i < BLOCK_N / 16; i++) {
            const int16 keys = IOTA16 + 16 * i;
            vstore16(keys >= visible.first && keys < visible.end ? vload16(i, scores) : -INFINITY, i, scores);
        }
    }
}

// Turns the scores of row `r` into weights, in place. Returns the factor by which its accumulator must be rescaled.
INLINE float softmax_step(RowTile *tile, int r, ScoreRules rules, Segment segment, int start, KeyRange valid,
                          float *scores) {
    const KeyRange from_start = {tile->visible[r].first - start, tile->visible[r].end - start};
    const KeyRange visible = intersect(from_start, valid);
    tile->row_sum[r] += nan_unless_finite(scores, visible);
    apply_rules(tile, r, rules, segment, start, visible, scores);

    float16 maxima = tile->row_max[r];
    UNROLL
    for (int i = 0; i < BLOCK_N / 16; i++) {
        maxima = MAX(maxima, vload16(i, scores));
    }
    const float new_max = max16(maxima);
    const float rescale = exp2_8((float8)(tile->row_max[r] - new_max)).s0;
    float16 row_sum = tile->row_sum[r] * rescale;
    NO_UNROLL
    for (int i = 0; i < BLOCK_N / 16; i++) {
        const float16 weights = exp2_16(vload16(i, scores) - new_max);
        row_sum += weights;
        vstore16(weights, i, scores);
    }
    tile->row_max[r] = new_max;
    tile->row_sum[r] = row_sum;
    return rescale;
}

TASK void attention_split(int task, POOL_PARAMETERS, CALL_PARAMETERS, RESULT_PARAMETERS) {
    const ScoreRules rules = {causal, window, has_bias, has_alibi, softcap, biases, slopes};
    const Results results = {out, out_stride, lse, n_tokens, n_heads};
    const Work work = find_work(task, n_splits, has_first_split, n_kv_heads);
    const int gqa_ratio = n_heads / n_kv_heads;
    const Segment segment = segment_of_split(segments, n_segments, work.unit, work.split, n_splits);
    const int n_rows = segment.n_rows * gqa_ratio;
    const int n_tiles = (n_rows + ROWS - 1) / ROWS;
    const KeyRange keys = keys_of_split((KeyRange){segment.first_key, segment.length}, work.split, n_splits, BLOCK_N);

    RowTile tiles[MAX_TILES];
    NO_UNROLL
    for (int i = 0; i < n_tiles * ROWS; i++) {
        RowTile *tile = tiles + i / ROWS;
        const int r = i % ROWS;
        const int row = min(i, n_rows - 1);  // Spare rows repeat the last one.
        const int query = row / gqa_ratio;
        const int head = work.kv_head * gqa_ratio + row % gqa_ratio;
        tile->query[r] = query;
        tile->head[r] = head;
        load_query(&tile->q, r, query_row(queries, n_heads, segment.first_row + query, head), score_scale * LOG2_E);
        clear_accumulator(&tile->acc, r);
        tile->visible[r] = visible_keys(rules, segment, query);
        tile->row_max[r] = NO_SCORE;
        tile->row_sum[r] = 0;
    }

    NO_UNROLL
    for (int start = keys.first / BLOCK_N * BLOCK_N; start < keys.end && keys.first < keys.end; start += BLOCK_N) {
        const KeyRows block = rows_at(THE_POOL, pages + segment.pages_offset, work.kv_head, start);
        // The next block is prefetched.
        const int next_start = start + BLOCK_N < keys.end ? start + BLOCK_N : start;
        const KeyRows next = rows_at(THE_POOL, pages + segment.pages_offset, work.kv_head, next_start);
        // These slots of the block hold keys of this task.
        const KeyRange valid = {max(keys.first - start, 0), min(keys.end - start, BLOCK_N)};
        NO_UNROLL
        for (RowTile *tile = tiles; tile < tiles + n_tiles; tile++) {
            float scores[ROWS][BLOCK_N] ALIGNED;
            float rescale[ROWS];
            compute_scores(&tile->q, block.k, next.k, valid, scores);
#if k_CENTRED
            apply_k_centring(&tile->q, block.k_centring, next.k_centring, scores);
#endif
            NO_UNROLL
            for (int r = 0; r < ROWS; r++) {
                rescale[r] = softmax_step(tile, r, rules, segment, start, valid, scores[r]);
            }
#if v_CENTRED
            apply_v_centring(&tile->acc, block.v_centring, next.v_centring, scores, rescale);
#endif
            accumulate_values(&tile->acc, block.v, next.v, valid, scores, rescale);
        }
    }

    NO_UNROLL
    for (int row = 0; row < n_rows; row++) {
        const RowTile *tile = tiles + row / ROWS;
        const int r = row % ROWS;
        const int token = segment.first_row + tile->query[r];
        const float row_sum = sum16(tile->row_sum[r]);
        const bool saw_keys = tile->row_max[r] > NO_SCORE || isnan(row_sum);
        const float factor = saw_keys ? 1 / row_sum : 0;
        NO_UNROLL
        for (int i = 0; i < PADDED_V / 16; i++) {
            const float16 values = read_accumulator(&tile->acc, r, i) * factor;
            store_masked(values, result_row(results, work.split, token, tile->head[r]), 16 * i, HEAD_V);
        }
        const float row_lse = saw_keys ? (tile->row_max[r] + log2(row_sum)) * LN_2 : -INFINITY;
        *result_lse(results, work.split, token, tile->head[r]) = row_lse;
    }
}
