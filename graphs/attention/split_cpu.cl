// Decode attention for CPUs (flash decoding). The kernel is `attention_split`, at the end.
//
// A row is one query and one head. A task is all rows of one sequence that share a KV head, over one split of the keys.
// It writes an output and a log-sum-exp for each row, and merge.cl joins the splits. There are too few rows to fill a
// vector's lanes, so K and V go from the cache straight into registers, where the rows use them. A row's arithmetic
// does not depend on the other rows, so over the same splits a query gets the same bits in decode as in a draft.
//
// For each BLOCK_N keys, which lie together in one page:
//   1. compute_scores, in split_keys_cpu.cl, multiplies each row's `Query` by K.
//   2. softmax_step masks a row's scores and takes a step of online softmax, with split_softmax_cpu.cl.
//   3. accumulate_values, in split_values_cpu.cl, adds the weights times V to each row's `Accumulator`.
// A centred cache type (kv4, kv3, kv2) stores each row as levels, times the row's step, plus the mean of its page.
// Steps 1 and 3 multiply only the levels, and the two `apply_..._centring` functions account for the rest.
//
// Constants from Python:
//   DECODE_ROWS            a task with this many rows is one tile
//   TILE_ROWS              any other task takes its rows in tiles of this many
//   MAX_ROWS               the most rows in a task, rounded up to whole tiles
//   BLOCK_N                the number of keys in a step of softmax
//   HEAD_V, PADDED_V       the head size of V, and the same rounded up to 16
//   k_CENTRED, v_CENTRED   whether K and V have a centred type

// Turns the scores of a row into weights, in place. Returns the factor by which its accumulator must be rescaled.
INLINE float softmax_step(Row *row, ScoreRules rules, Segment segment, int start, KeyRange valid, float *scores) {
    const KeyRange from_start = {row->visible.first - start, row->visible.end - start};
    const KeyRange visible = intersect(from_start, valid);
    row->row_sum += nan_unless_finite(scores, visible);
    apply_softcap(rules, scores);
    if (rules.has_bias || rules.has_alibi) {
        NO_UNROLL
        for (int j = visible.first; j < visible.end; j++) {
            scores[j] += LOG2_E * score_bias(rules, segment, row->query, row->head, start + j);
        }
    }
    apply_mask(visible, scores);
    return update_softmax(row, scores);
}

TASK void attention_split(int task, POOL_PARAMETERS, CALL_PARAMETERS, RESULT_PARAMETERS) {
    const ScoreRules rules = {causal, window, has_bias, has_alibi, softcap, biases, slopes};
    const Results results = {out, out_stride, lse, n_tokens, n_heads};
    const Work work = find_work(task, n_splits, has_first_split, n_kv_heads);
    const int gqa_ratio = n_heads / n_kv_heads;
    const Segment segment = segment_of_split(segments, n_segments, work.unit, work.split, n_splits);
    const int n_rows = segment.n_rows * gqa_ratio;
    const int n_tiled_rows = n_rows == DECODE_ROWS ? n_rows : ROUND_UP(n_rows, TILE_ROWS);
    const KeyRange keys = keys_of_split((KeyRange){segment.first_key, segment.length}, work.split, n_splits, BLOCK_N);

    Row rows[MAX_ROWS];
    Query q[MAX_ROWS];
    Accumulator acc[MAX_ROWS];
    float scores[MAX_ROWS][BLOCK_N] ALIGNED;
    float rescale[MAX_ROWS];
    NO_UNROLL
    for (int r = 0; r < n_tiled_rows; r++) {
        // The spare rows of the last tile repeat the last query. They skip softmax, and nobody reads their results.
        const int row = min(r, n_rows - 1);
        const int query = row / gqa_ratio;
        const int head = work.kv_head * gqa_ratio + row % gqa_ratio;
        rows[r] = (Row){(float16)0, NO_SCORE, query, head, visible_keys(rules, segment, query)};
        load_query(q + r, query_row(queries, n_heads, segment.first_row + query, head), score_scale * LOG2_E);
        clear_accumulator(acc + r);
        rescale[r] = 0;
    }

    NO_UNROLL
    for (int start = keys.first / BLOCK_N * BLOCK_N; start < keys.end && keys.first < keys.end; start += BLOCK_N) {
        const KeyRows block = rows_at(THE_POOL, pages + segment.pages_offset, work.kv_head, start);
        // The next block is prefetched.
        const int next_start = start + BLOCK_N < keys.end ? start + BLOCK_N : start;
        const KeyRows next = rows_at(THE_POOL, pages + segment.pages_offset, work.kv_head, next_start);
        // These slots of the block hold keys of this task.
        const KeyRange valid = {max(keys.first - start, 0), min(keys.end - start, BLOCK_N)};
        compute_scores(q, n_rows, block.k, next.k, valid, scores);
#if k_CENTRED
        apply_k_centring(q, n_rows, block.k_centring, next.k_centring, scores);
#endif
        NO_UNROLL
        for (int r = 0; r < n_rows; r++) {
            rescale[r] = softmax_step(rows + r, rules, segment, start, valid, scores[r]);
        }
#if v_CENTRED
        apply_v_centring(acc, n_rows, block.v_centring, next.v_centring, scores, rescale);
#endif
        accumulate_values(acc, n_rows, block.v, next.v, valid, scores, rescale);
    }

    NO_UNROLL
    for (int r = 0; r < n_rows; r++) {
        write_row(rows + r, acc + r, results, work.split, segment.first_row + rows[r].query);
    }
}
