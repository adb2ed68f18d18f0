// The simplest attention kernel. A GPU uses it when its fast kernels have failed their checks. Read it first: the other
// kernels compute the same online softmax, a tile at a time.
//
// A task is one query, one head and one split of the keys. It reads its keys from the paged cache one by one, in f32,
// and writes an output and a log-sum-exp. The parameters and the masking rules are those of call.cl.
//
// Constants from Python:
//   SPARSE               1 if a query sees only its chosen blocks, which sparse.cl describes
//   HEAD_V               the head size of V
//   PADDED_K, PADDED_V   the head sizes, rounded up to 16

// Splits meet at multiples of this many keys.
#define SPLIT_STEP 4

#if SPARSE
TASK void attention_sparse_plain(int task, POOL_PARAMETERS, CALL_PARAMETERS, BLOCK_PARAMETERS, RESULT_PARAMETERS,
                                 LAUNCH_PARAMETERS) {
#else
TASK void attention_plain(int task, POOL_PARAMETERS, CALL_PARAMETERS, RESULT_PARAMETERS, LAUNCH_PARAMETERS) {
#endif
    const ScoreRules rules = {causal, window, has_bias, has_alibi, softcap, biases, slopes};
    const Results results = {out, out_stride, lse, n_tokens, n_heads};
    const int head = task % n_heads;
    const int token = task / n_heads % n_tokens;
    const int split = task / n_heads / n_tokens;
    int sequence = 0;
    while (token >= segment_at(segments, sequence).first_row + segment_at(segments, sequence).n_rows) {
        sequence++;
    }
    const Segment segment = segment_of_split(segments, n_segments, sequence, split, n_splits);
    const int query = token - segment.first_row;
    global const float *q = query_row(queries, n_heads, token, head);
    const KeyRange visible = visible_keys(rules, segment, query);
#if SPARSE
    // The keys of the query's blocks are numbered from 0, as if those lay end to end.
    const KeyRange all = share_of_keys((KeyRange){0, n_blocks * block_size}, launch, n_launches, SPLIT_STEP);
    const KeyRange numbers = split == n_splits ? all : share_of_keys(all, split, n_splits, SPLIT_STEP);
#else
    const KeyRange numbers = keys_of_launch(visible, launch, n_launches, split, n_splits, SPLIT_STEP);
#endif

    float row_max = NO_SCORE;
    float row_sum = 0;
    float16 acc[PADDED_V / 16] = {0};
    for (int number = numbers.first; number < numbers.end; number++) {
#if SPARSE
        const int block = max(blocks[(size_t)token * n_blocks + number / block_size], -1);
        const int key = block * block_size + number % block_size;
        if (key < visible.first || key >= visible.end) {
            continue;
        }
#else
        const int key = number;
#endif
        const int kv_head = head / (n_heads / n_kv_heads);
        const KeyRows rows = rows_at(THE_POOL, pages + segment.pages_offset, kv_head, key);
        float16 qk = 0;
        for (int i = 0; i < PADDED_K / 16; i++) {
            qk = fma(vload16(i, q), read_k(rows, i), qk);
        }
        float score = sum16(qk) * score_scale;
        if (softcap != 0) {
            score = softcap * tanh(score / softcap);
        }
        score += score_bias(rules, segment, query, head, key);

        const float new_max = MAX(row_max, score);
        const float rescale = exp(row_max - new_max);
        const float weight = exp(score - new_max);
        for (int i = 0; i < PADDED_V / 16; i++) {
            acc[i] = fma(read_v(rows, i), (float16)weight, acc[i] * rescale);
        }
        row_max = new_max;
        row_sum = fma(row_sum, rescale, weight);
    }

    const float earlier = earlier_lse(results, launch, split, token, head);
    const Normalizer normalizer = join_launches(row_max * LOG2_E, row_sum, earlier);
    global float *result = result_row(results, split, token, head);
    for (int i = 0; i < PADDED_V / 16; i++) {
        const float16 added = acc[i] * normalizer.acc_factor;
        const float16 kept = launch ? load_masked(result, 16 * i, HEAD_V) * normalizer.earlier_factor : 0;
        store_masked(added + kept, result, 16 * i, HEAD_V);
    }
    *result_lse(results, split, token, head) = normalizer.lse;
}
