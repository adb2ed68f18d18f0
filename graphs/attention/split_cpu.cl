// Decode attention for CPUs. A task is all rows of one sequence that share a KV head (a row is a query and a head), over
// one split of the keys. There are too few rows to fill the lanes, so each block goes from the cache straight into
// registers, where ROWS rows use it: split_keys_cpu.cl and split_values_cpu.cl say how.
// It takes KEYS keys at a time, which lie together in one page. Scores are in base 2.
typedef struct {
    Queries q;
    Sums out;
    float16 total[ROWS];
    float top[ROWS];
    int query[ROWS], head[ROWS];
    Span seen[ROWS];
} Pass;

// Gives zeros if the scores of the keys in `seen` are finite, and otherwise a NaN. A key that has overflowed its cache
// type has no finite score, and exp2_16 would turn that into a plausible weight.
INLINE float16 nan_unless_finite(const float *scores, Span seen) {
    float16 zeros = 0;
    if (seen.end - seen.first == KEYS) {
        UNROLL for (int i = 0; i < KEYS / 16; i++) zeros += 0 * vload16(i, scores);
    } else {
        NO_UNROLL for (int i = 0; i < KEYS / 16; i++) {
            int16 j = IOTA16 + 16 * i;
            zeros += j >= seen.first && j < seen.end ? 0 * vload16(i, scores) : 0;
        }
    }
    return zeros;
}

// Turns a row's scores into weights, and returns the factor for its sums so far.
INLINE float weigh(Pass *pass, int r, Rules rules, Segment segment, int start, Span real, float *scores) {
    const Span seen = {max(pass->seen[r].first - start, real.first), min(pass->seen[r].end - start, real.end)};
    pass->total[r] += nan_unless_finite(scores, seen);
    if (rules.softcap != 0) NO_UNROLL for (int i = 0; i < KEYS / 16; i++) vstore16(softcap16(vload16(i, scores), rules.softcap * LOG2_E), i, scores);
    if (rules.has_bias || rules.has_alibi)
        NO_UNROLL for (int j = seen.first; j < seen.end; j++) scores[j] += LOG2_E * score_offset(rules, segment, pass->query[r], pass->head[r], start + j);
    if (seen.end - seen.first < KEYS)
        NO_UNROLL for (int i = 0; i < KEYS / 16; i++) {
            int16 j = IOTA16 + 16 * i;
            vstore16(j >= seen.first && j < seen.end ? vload16(i, scores) : -INFINITY, i, scores);
        }
    float16 peaks = pass->top[r];
    UNROLL for (int i = 0; i < KEYS / 16; i++) peaks = MAX(peaks, vload16(i, scores));
    float top = max16(peaks), fade = exp2_8((float8)(pass->top[r] - top)).s0;
    float16 total = pass->total[r] * fade;
    NO_UNROLL for (int i = 0; i < KEYS / 16; i++) {
        float16 weights = exp2_16(vload16(i, scores) - top);
        total += weights;
        vstore16(weights, i, scores);
    }
    pass->top[r] = top, pass->total[r] = total;
    return fade;
}

TASK void attention_split(int task, POOL_PARAMETERS, CALL_PARAMETERS, RESULT_PARAMETERS) {
    int split = task % ALL_SPLITS, kv_head = task / ALL_SPLITS % n_kv_heads, group = n_heads / n_kv_heads;
    const Segment segment = OWN_SEGMENT(task / ALL_SPLITS / n_kv_heads);
    int n_rows = segment.n_rows * group, n_passes = (n_rows + ROWS - 1) / ROWS;
    Span keys = share_of((Span){segment.first_key, segment.length}, OWN_SPLIT, n_splits, KEYS);

    Pass passes[MAX_PASSES];
    NO_UNROLL for (int row = 0; row < n_passes * ROWS; row++) {
        Pass *pass = passes + row / ROWS;
        int r = row % ROWS, real = min(row, n_rows - 1);  // spare rows repeat the last
        int query = pass->query[r] = real / group, head = pass->head[r] = kv_head * group + real % group;
        global const float *q = queries + ((size_t)(segment.first_row + query) * n_heads + head) * PADDED_K;
        set_query(&pass->q, r, q, score_scale * LOG2_E);
        clear_sums(&pass->out, r);
        pass->seen[r] = visible_keys(THE_RULES, segment, query);
        pass->top[r] = NO_SCORE, pass->total[r] = 0;
    }

    NO_UNROLL for (int start = keys.first / KEYS * KEYS; start < keys.end && keys.first < keys.end; start += KEYS) {
        KeyRows rows = rows_at(THE_POOL, pages + segment.pages_offset, kv_head, start);
        KeyRows next = rows_at(THE_POOL, pages + segment.pages_offset, kv_head, start + KEYS < keys.end ? start + KEYS : start);
        Span real = {max(keys.first - start, 0), min(keys.end - start, KEYS)};
        NO_UNROLL for (Pass *pass = passes; pass < passes + n_passes; pass++) {
            float scores[ROWS][KEYS] ALIGNED, fade[ROWS];
            score(&pass->q, rows.k, next.k, real, scores);
#if k_CENTRED
            frame_scores(&pass->q, rows.k_centring, next.k_centring, scores);
#endif
            NO_UNROLL for (int r = 0; r < ROWS; r++) fade[r] = weigh(pass, r, THE_RULES, segment, start, real, scores[r]);
#if v_CENTRED
            frame_weights(&pass->out, rows.v_centring, next.v_centring, scores, fade);
#endif
            add_values(&pass->out, rows.v, next.v, real, scores, fade);
        }
    }

    NO_UNROLL for (int row = 0; row < n_rows; row++) {
        const Pass *pass = passes + row / ROWS;
        int r = row % ROWS, token = segment.first_row + pass->query[r];
        const float total = sum16(pass->total[r]);
        const bool seen = pass->top[r] > NO_SCORE || isnan(total);
        const float gain = seen ? 1 / total : 0;
        NO_UNROLL for (int i = 0; i < PADDED_V / 16; i++)
            store_masked(read_sums(&pass->out, r, i) * gain, RESULT_ROW(split, token, pass->head[r]), 16 * i, HEAD_V);
        RESULT_LSE(split, token, pass->head[r]) = seen ? (pass->top[r] + log2(total)) * LN_2 : -INFINITY;
    }
}
