// Decode attention for CPUs, in f32. A task is all rows of one sequence that share a KV head (a row is a query and a
// head), over one split of the keys. There are too few rows to fill the lanes, so a head's values lie across them, and
// each block goes from the cache straight into registers, where ROWS rows use it.
// It takes KEYS keys at a time, which lie together in one page. Scores are in base 2.
#define EACH_ROW UNROLL for (int r = 0; r < ROWS; r++)
#define VECTORS_K (PADDED_K / 16)
#define VECTORS_V (PADDED_V / 16)

typedef struct {
    float16 q[VECTORS_K][ROWS], out[VECTORS_V][ROWS], total[ROWS];
    float top[ROWS];
    int query[ROWS], head[ROWS];
} Pass;

// Sums neighbouring lanes: three rounds turn eight vectors into their eight totals.
INLINE float8 fold(float8 a, float8 b) { return (float8)(a.s02, b.s02, a.s46, b.s46) + (float8)(a.s13, b.s13, a.s57, b.s57); }
INLINE float8 totals_of(const float8 *x) {
    float8 low = fold(fold(x[0], x[1]), fold(x[2], x[3])), high = fold(fold(x[4], x[5]), fold(x[6], x[7]));
    return (float8)(low.lo, high.lo) + (float8)(low.hi, high.hi);
}

// `rows` are those of the tile's first slot, and `real` is the part of the tile that holds keys of this task.
OUTLINE void score(const Pass *pass, KeyRows rows, KeyRows next, Span real, float scores[][KEYS]) {
    float8 partial[ROWS][KEYS];
    if (real.end - real.first < KEYS) ROLLED for (int j = 0; j < KEYS; j++) EACH_ROW partial[r][j] = 0;
    ROLLED for (int j = real.first; j < real.end; j++) {
        UNROLL for (int line = 0; line < K_ROW_BYTES; line += 64) PREFETCH(next.k + j * K_ROW_BYTES + line);
        float16 sums[ROWS];
        EACH_ROW sums[r] = 0;
        _Pragma("unroll 8") for (uint i = 0; i < VECTORS_K; i++) {
            float16 k = k_read16(rows.k + j * K_ROW_BYTES, i);
            EACH_ROW sums[r] = fma(pass->q[i][r], k, sums[r]);
        }
        EACH_ROW partial[r][j] = sums[r].lo + sums[r].hi;
    }
    ROLLED for (int r = 0; r < ROWS; r++) ROLLED for (int j = 0; j < KEYS; j += 8) vstore8(totals_of(partial[r] + j), 0, scores[r] + j);
}

// Turns a row's scores into weights, and returns the factor for its sums so far.
INLINE float weigh(Pass *pass, int r, Rules rules, Segment segment, int start, Span real, float *scores) {
    Span seen = visible_keys(rules, segment, pass->query[r]);
    seen = (Span){max(seen.first - start, real.first), min(seen.end - start, real.end)};
    if (rules.softcap != 0) ROLLED for (int i = 0; i < KEYS / 16; i++) vstore16(capped16(vload16(i, scores), rules.softcap * LOG2_E), i, scores);
    if (rules.has_bias || rules.has_alibi)
        ROLLED for (int j = seen.first; j < seen.end; j++) scores[j] += LOG2_E * score_offset(rules, segment, pass->query[r], pass->head[r], start + j);
    if (seen.end - seen.first < KEYS)
        ROLLED for (int i = 0; i < KEYS / 16; i++) {
            int16 j = COUNT16 + 16 * i;
            vstore16(j >= seen.first && j < seen.end ? vload16(i, scores) : -INFINITY, i, scores);
        }
    float16 peaks = pass->top[r];
    UNROLL for (int i = 0; i < KEYS / 16; i++) peaks = LARGER(peaks, vload16(i, scores));
    float top = largest16(peaks), fade = exp2_8((float8)(pass->top[r] - top)).s0;
    float16 total = pass->total[r] * fade;
    ROLLED for (int i = 0; i < KEYS / 16; i++) {
        float16 weights = exp2_16(vload16(i, scores) - top);
        total += weights;
        vstore16(weights, i, scores);
    }
    pass->top[r] = top, pass->total[r] = total;
    return fade;
}

OUTLINE void gather_values(Pass *pass, KeyRows rows, KeyRows next, Span real, const float weights[][KEYS], const float *fade) {
    _Pragma("unroll 2") for (uint i = 0; i < VECTORS_V; i++) {
        float16 sums[ROWS];
        EACH_ROW sums[r] = pass->out[i][r] * fade[r];
        ROLLED for (int j = real.first; j < real.end; j++) {
            PREFETCH(next.v + (i * KEYS + j) * (V_ROW_BYTES / VECTORS_V));
            float16 v = v_read16(rows.v + j * V_ROW_BYTES, i);
            EACH_ROW sums[r] = fma((float16)weights[r][j], v, sums[r]);
        }
        EACH_ROW pass->out[i][r] = sums[r];
    }
}

TASK void attention_split(int task, POOL_PARAMETERS, CALL_PARAMETERS, RESULT_PARAMETERS) {
    int split = task % n_splits, kv_head = task / n_splits % n_kv_heads, group = n_heads / n_kv_heads;
    const Segment segment = SEGMENT(task / n_splits / n_kv_heads);
    int n_rows = segment.n_rows * group, n_passes = (n_rows + ROWS - 1) / ROWS;
    Span keys = share_of((Span){segment.first_key, segment.length}, split, n_splits, KEYS);

    Pass passes[MAX_PASSES];
    ROLLED for (int row = 0; row < n_passes * ROWS; row++) {
        Pass *pass = passes + row / ROWS;
        int r = row % ROWS, real = min(row, n_rows - 1);  // spare rows repeat the last
        int query = pass->query[r] = real / group, head = pass->head[r] = kv_head * group + real % group;
        global const float *q = queries + ((size_t)(segment.first_row + query) * n_heads + head) * PADDED_K;
        ROLLED for (int i = 0; i < VECTORS_K; i++) pass->q[i][r] = vload16(i, q) * (score_scale * LOG2_E);
        ROLLED for (int i = 0; i < VECTORS_V; i++) pass->out[i][r] = 0;
        pass->top[r] = NO_SCORE, pass->total[r] = 0;
    }

    ROLLED for (int start = keys.first / KEYS * KEYS; start < keys.end && keys.first < keys.end; start += KEYS) {
        KeyRows rows = rows_at(THE_POOL, pages + segment.pages_at, kv_head, start);
        KeyRows next = rows_at(THE_POOL, pages + segment.pages_at, kv_head, start + KEYS < keys.end ? start + KEYS : start);
        Span real = {max(keys.first - start, 0), min(keys.end - start, KEYS)};
        ROLLED for (Pass *pass = passes; pass < passes + n_passes; pass++) {
            float scores[ROWS][KEYS] ALIGNED, fade[ROWS];
            score(pass, rows, next, real, scores);
            ROLLED for (int r = 0; r < ROWS; r++) fade[r] = weigh(pass, r, THE_RULES, segment, start, real, scores[r]);
            gather_values(pass, rows, next, real, scores, fade);
        }
    }

    ROLLED for (int row = 0; row < n_rows; row++) {
        const Pass *pass = passes + row / ROWS;
        int r = row % ROWS, token = segment.first_row + pass->query[r];
        bool seen = pass->top[r] > NO_SCORE;
        float total = sum16(pass->total[r]), gain = seen ? 1 / total : 0;
        ROLLED for (int i = 0; i < VECTORS_V; i++) store_within(pass->out[i][r] * gain, RESULT_ROW(split, token, pass->head[r]), 16 * i, HEAD_V);
        RESULT_LSE(split, token, pass->head[r]) = seen ? (pass->top[r] + log2(total)) * LN_2 : -INFINITY;
    }
}
