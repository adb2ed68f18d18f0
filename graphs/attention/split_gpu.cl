// Decode attention in f32, for GPUs without XMX and for f32 and bf16 caches. A work-group is all rows of one sequence
// that share a KV head (a row is a query and a head; at most MOST_ROWS), over one split of the keys. A team of TEAM
// lanes reads one key's row, 16 values each, straight from the cache into registers, where ROWS rows use them.
// It takes KEYS keys at a time, in three steps with only scores between them, so that Q and the sums of V never need
// registers at once. Scores are in base 2.
#define PIECES_K (PADDED_K / 16)
#define PIECES_V (PADDED_V / 16)
#define TEAM (MAX(PIECES_K, PIECES_V) <= 4 ? 4 : 8)
#define TEAMS (ITEMS / TEAM)
#define FIRST_PIECE(count) (count > 2 * TEAM ? OPAQUE_ZERO(chunk.pool.page_shift) : 0)
#define EACH_ROW UNROLL for (int r = 0; r < ROWS; r++)

typedef struct { Pool pool; global const int *pages; int head, start, count; } Chunk;
INLINE KeyRows key_rows(Chunk chunk, int j) { return rows_at(chunk.pool, chunk.pages, chunk.head, chunk.start + j); }

INLINE void score(Chunk chunk, global const float *const *rows, local float scores[][KEYS]) {
    NO_UNROLL for (int first = FIRST_PIECE(PIECES_K); first < PIECES_K; first += TEAM) {
        const int piece = min(first + LOCAL_ID % TEAM, PIECES_K - 1);
        float16 q[ROWS];
        EACH_ROW q[r] = first + LOCAL_ID % TEAM < PIECES_K ? vload16(piece, rows[r]) : 0;
        NO_UNROLL for (int turn = 0; turn < chunk.count; turn += TEAMS) {
            const int j = turn + LOCAL_ID / TEAM;
            float16 k = read_k(key_rows(chunk, min(j, chunk.count - 1)), piece);
            EACH_ROW {
                float sum = 0;
                UNROLL for (int i = 0; i < 16; i++) sum = fma(q[r][i], k[i], sum);
                sum = cluster_sum(sum, TEAM);
                if (LOCAL_ID % TEAM == 0) scores[r][j] = first ? scores[r][j] + sum : sum;
            }
        }
    }
}

// Each team sums its own keys. The teams' sums then meet in `partial`, where each channel has one work-item.
INLINE void add_values(Chunk chunk, local const float weights[][KEYS], local const float *fades, local float partial[][16 * TEAM],
                       local float results[][PADDED_V]) {
    NO_UNROLL for (int first = FIRST_PIECE(PIECES_V); first < PIECES_V; first += TEAM) {
        float16 sums[ROWS];
        EACH_ROW sums[r] = 0;
        NO_UNROLL for (int j = LOCAL_ID / TEAM; j < chunk.count; j += TEAMS) {
            float16 v = read_v(key_rows(chunk, j), min(first + LOCAL_ID % TEAM, PIECES_V - 1));
            EACH_ROW sums[r] = fma(v, (float16)weights[r][j], sums[r]);
        }
        EACH_ROW {
            vstore16(sums[r], LOCAL_ID % TEAM, partial[LOCAL_ID / TEAM]);
            BARRIER;
            if (LOCAL_ID < 16 * min(TEAM, PIECES_V - first)) {
                float sum = results[r][16 * first + LOCAL_ID] * fades[r];
                for (int team = 0; team < TEAMS; team++) sum += partial[team][LOCAL_ID];
                results[r][16 * first + LOCAL_ID] = sum;
            }
            BARRIER;
        }
    }
}

WORK_GROUP_SIZE(ITEMS)
kernel void attention_split_gpu(POOL_PARAMETERS, CALL_PARAMETERS, RESULT_PARAMETERS, ROUND_PARAMETERS) {
    local float scores[ROUND_UP(MOST_ROWS, ROWS)][KEYS], results[ROUND_UP(MOST_ROWS, ROWS)][PADDED_V], fades[ROUND_UP(MOST_ROWS, ROWS)];
    local float partial[TEAMS][16 * TEAM] ALIGNED;
    const int task = get_group_id(0), split = task % ALL_SPLITS, kv_head = task / ALL_SPLITS % n_kv_heads, group = n_heads / n_kv_heads;
    const Segment segment = OWN_SEGMENT(task / ALL_SPLITS / n_kv_heads);
    const Span keys = OWN_SHARE(((Span){segment.first_key, segment.length}), TEAMS);
    const int n_rows = segment.n_rows * group;
    // Softmax and the result of row n belong to sub-group n.
    const int query = SUB_GROUP / group, head = kv_head * group + SUB_GROUP % group;
    const Span seen = visible_keys(THE_RULES, segment, query);
    float top = NO_SCORE, total = 0;
    for (int i = LOCAL_ID; i < ROUND_UP(n_rows, ROWS) * PADDED_V; i += ITEMS) results[i / PADDED_V][i % PADDED_V] = 0;

    NO_UNROLL for (int start = keys.first; start < keys.end; start += KEYS) {
        const Chunk chunk = {THE_POOL, pages + segment.pages_offset, kv_head, start, min(KEYS, keys.end - start)};
        NO_UNROLL for (int first = 0; first < n_rows; first += ROWS) {
            global const float *rows[ROWS];
            EACH_ROW {
                int row = min(first + r, n_rows - 1);  // spare rows repeat the last
                rows[r] = queries + ((size_t)(segment.first_row + row / group) * n_heads + kv_head * group + row % group) * PADDED_K;
            }
            score(chunk, rows, scores + first);
        }
        BARRIER;
        if (SUB_GROUP < n_rows) {
            local float *own = scores[SUB_GROUP];
            float peak = top;
            for (int j = LANE; j < chunk.count; j += LANES) {
                float value = own[j] * score_scale;
                if (SOFTCAP_USED) value = softcap * tanh(value / softcap);
                bool visible = start + j >= seen.first && start + j < seen.end;
                own[j] = visible ? (value + (OFFSETS_USED ? score_offset(THE_RULES, segment, query, head, start + j) : 0)) * LOG2_E : -INFINITY;
                peak = fmax(peak, own[j]);
            }
            peak = sub_group_reduce_max(peak);
            const float fade = native_exp2(top - peak);
            top = peak, total *= fade;
            if (LANE == 0) fades[SUB_GROUP] = fade;
            for (int j = LANE; j < chunk.count; j += LANES) total += own[j] = native_exp2(own[j] - top);
        }
        BARRIER;
        NO_UNROLL for (int first = 0; first < n_rows; first += ROWS) add_values(chunk, scores + first, fades + first, partial, results + first);
    }

    const int token = segment.first_row + query;
    const Joined joined = join_rounds(top, sub_group_reduce_add(total), SUB_GROUP < n_rows ? EARLIER_LSE(token, head) : 0);
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    if (SUB_GROUP >= n_rows) return;
    global float *result = RESULT_ROW(split, token, head);
    for (int i = LANE; i < HEAD_V; i += LANES) result[i] = results[SUB_GROUP][i] * joined.gain + (round ? result[i] * joined.kept : 0);
    if (LANE == 0) RESULT_LSE(split, token, head) = joined.lse;
}
