// Flash attention for GPUs. A work-group is a block of rows that share one KV head (a row is a query and a head). It
// dequantizes KEYS keys at a time into local memory as FP16, and each sub-group multiplies them for LANES rows.
// A lane is a row. K and V are the A operands of matrix_mad, and Q and the weights are B, so scores come out in the
// lane that needs them next: softmax has no step across lanes, and the weights never leave their registers.
// Where a head outgrows the registers, SLICES sub-groups share the rows. Each holds a slice of Q and of the output,
// and they add up their scores in local memory.
//
// FP16 cannot hold every value, so each row of Q, K and V is scaled by a power of two. V's exponent joins its key's
// score, so that one large row costs the others no precision. Scores are in base 2.
#define BLOCK_ROWS (ITEMS / SLICES)
#define PIECES_K (PADDED_K / 16)
#define PIECES_V (PADDED_V / 16)
#define OWN_K ((PIECES_K + SLICES - 1) / SLICES)
#define OWN_V ((PIECES_V + SLICES - 1) / SLICES)
#define EACH_EIGHT UNROLL for (int m = 0; m < KEYS / 8; m++)
#define EACH_OUTPUT UNROLL for (int i = 0; i < 2 * OWN_V; i++)
// Weights are kept near 2^8, well clear of FP16's denormals. They may grow 2^7 past that before the sums are rescaled.
#define HEADROOM 8
#define SLACK 7

typedef struct {
    ushort k[PIECES_K][KEYS][16] ALIGNED, v[KEYS / 16][PADDED_V][16] ALIGNED;
    float k_factor[KEYS], v_shift[KEYS], v_gain[KEYS];
} Opened;

// Neighbouring work-items take neighbouring keys, so that their writes to V's transpose fall side by side.
// A slot outside `keys` may hold anything, so the nearest real key stands in for it. It is masked either way.
INLINE void open_keys(Pool pool, global const int *pages, int head, int start, Span keys, local Opened *opened) {
    const int j = ITEM % KEYS, share = ITEM / KEYS;
    KeyRows rows = rows_at(pool, pages, head, clamp(start + j, keys.first, keys.end - 1));
    int k_shift = K_IS_HALF ? 0 : half_shift(k_bound(rows.k, PADDED_K), -60, 60);
    int v_shift = V_IS_HALF ? 0 : half_shift(v_bound(rows.v, PADDED_V), -50, 30);
    if (share == 0) opened->k_factor[j] = power_of_two(-k_shift), opened->v_shift[j] = v_shift, opened->v_gain[j] = power_of_two(v_shift);
    ROLLED for (int piece = share; piece < PIECES_K; piece += ITEMS / KEYS)
        *(local int8 *)opened->k[piece][j] = to_halves(k_read16(rows.k, piece) * power_of_two(k_shift));
    ROLLED for (int piece = share; piece < PIECES_V; piece += ITEMS / KEYS) {
        ushort16 halves = as_ushort16(to_halves(v_read16(rows.v, piece) * power_of_two(v_shift)));
        UNROLL for (int i = 0; i < 16; i++) opened->v[j / 16][16 * piece + i][j % 16] = halves[i];
    }
}

// Returns the factor that its scores need.
INLINE float load_query(global const float *row, int slice, int8 *q) {
    float peak = 0;
    ROLLED for (int i = 0; i < PIECES_K; i++) peak = fmax(peak, largest16(fabs(vload16(i, row))));
    int shift = half_shift(peak, -60, 60);
    UNROLL for (int i = 0; i < OWN_K; i++) q[i] = to_halves(vload16(min(slice * OWN_K + i, PIECES_K - 1), row) * power_of_two(shift));
    return power_of_two(-shift);
}

INLINE float8 apply_rules(Rules rules, Segment segment, int query, int head, int first_key, Span seen, float8 scores) {
    if (rules.softcap != 0) scores = capped8(scores, rules.softcap * LOG2_E);
    if (rules.has_bias || rules.has_alibi)
        UNROLL for (int i = 0; i < 8; i++)
            if (first_key + i >= seen.first && first_key + i < seen.end) scores[i] += LOG2_E * score_offset(rules, segment, query, head, first_key + i);
    if (first_key >= seen.first && first_key + 8 <= seen.end) return scores;
    return COUNT16.lo + first_key >= seen.first && COUNT16.lo + first_key < seen.end ? scores : -INFINITY;
}

// Long ranges of keys take `n_rounds` launches, to stay under the driver's watchdog. Each resumes the last one's result.
IN_GROUPS(ITEMS)
kernel void attention_tiled_gpu(POOL_PARAMETERS, CALL_PARAMETERS, RESULT_PARAMETERS, int n_blocks, int round, int n_rounds) {
    local Opened opened;
    local float partial[SLICES > 1 ? ITEMS / LANES : 1][KEYS][LANES];
    const int task = get_group_id(0), split = task % n_splits, kv_head = task / n_splits % n_kv_heads, group = n_heads / n_kv_heads;
    const Block block = find_block(segments, n_segments, n_blocks - 1 - task / n_splits / n_kv_heads, BLOCK_ROWS, group);
    if (!block.n_rows) return;
    const Segment segment = SEGMENT(block.segment);
    const Rules rules = THE_RULES;
    const Span keys = share_of(share_of(keys_of_block(rules, segment, block, group), round, n_rounds, KEYS), split, n_splits, KEYS);

    // Spare lanes repeat the last row. Spare sub-groups only help to open keys.
    const int slice = SUB_GROUP % SLICES, first_own = SUB_GROUP / SLICES * LANES, row = block.first_row + min(first_own + LANE, block.n_rows - 1);
    const int query = row / group, head = kv_head * group + row % group, token = segment.first_row + query;
    const bool working = first_own < block.n_rows, real = first_own + LANE < block.n_rows;
    Span seen = visible_keys(rules, segment, query);
    seen = (Span){max(seen.first, keys.first), min(seen.end, keys.end)};
    int8 q[OWN_K];
    const float q_factor = load_query(queries + ((size_t)token * n_heads + head) * PADDED_K, slice, q) * score_scale * LOG2_E;
    global float *result = RESULT_ROW(split, token, head);

    float8 sums[2 * OWN_V];
    const bool resumes = round && real;
    float top = resumes ? fmax(RESULT_LSE(split, token, head) * LOG2_E, NO_SCORE) : NO_SCORE, total = top > NO_SCORE ? 1 << HEADROOM : 0;
    EACH_OUTPUT sums[i] = 0;
    if (resumes) EACH_OUTPUT UNROLL for (int c = 0; c < 8; c++) {
        int channel = 16 * slice * OWN_V + 8 * i + c;
        if (channel < HEAD_V) sums[i][c] = result[channel] * total;
    }
    if (round) barrier(CLK_GLOBAL_MEM_FENCE);

    ROLLED for (int start = keys.first / KEYS * KEYS; start < keys.end && keys.first < keys.end; start += KEYS) {
        SYNC;
        open_keys(THE_POOL, pages + segment.pages_at, kv_head, start, keys, &opened);
        SYNC;
        float8 scores[KEYS / 8];
        EACH_EIGHT scores[m] = 0;
        UNROLL for (int i = 0; i < OWN_K; i++)
            if (working && (PIECES_K % SLICES == 0 || slice * OWN_K + i < PIECES_K))
                EACH_EIGHT scores[m] = matrix_mad(local_a(opened.k[slice * OWN_K + i][8 * m]), q[i], scores[m]);
#if SLICES > 1
        UNROLL for (int j = 0; j < KEYS; j++) partial[SUB_GROUP][j][LANE] = scores[j / 8][j % 8];
        SYNC;
        EACH_EIGHT scores[m] = 0;
        ROLLED for (int other = SUB_GROUP - slice; other < SUB_GROUP - slice + SLICES; other++)
            UNROLL for (int j = 0; j < KEYS; j++) scores[j / 8][j % 8] += partial[other][j][LANE];
#endif
        if (!working) continue;

        float peak = NO_SCORE;
        EACH_EIGHT {
            scores[m] *= K_IS_HALF ? (float8)q_factor : vload8(m, opened.k_factor) * q_factor;
            scores[m] = apply_rules(rules, segment, query, head, start + 8 * m, seen, scores[m]);
            if (!V_IS_HALF) scores[m] -= vload8(m, opened.v_shift);
            peak = fmax(peak, largest8(scores[m]));
        }
        if (peak > top + SLACK) {
            float fade = native_exp2(top - peak);
            top = peak, total *= fade;
            EACH_OUTPUT sums[i] *= fade;
        }
        UNROLL for (int sixteen = 0; sixteen < KEYS / 16; sixteen++) {
            float16 weights = native_exp2((float16)(scores[2 * sixteen], scores[2 * sixteen + 1]) - top + HEADROOM);
            total += sum16(V_IS_HALF ? weights : weights * vload16(sixteen, opened.v_gain));
            int8 b = to_halves(weights);
            EACH_OUTPUT
                if (PIECES_V % SLICES == 0 || slice * OWN_V + i / 2 < PIECES_V)
                    sums[i] = matrix_mad(local_a(opened.v[sixteen][16 * slice * OWN_V + 8 * i]), b, sums[i]);
        }
    }

    if (!real) return;
    const float gain = total > 0 ? 1 / total : 0;
    EACH_OUTPUT {
        int first = 16 * slice * OWN_V + 8 * i;
        if (first + 8 <= HEAD_V) vstore8(sums[i] * gain, 0, result + first);
        else if (HEAD_V % 8) UNROLL for (int c = 0; c < HEAD_V % 8; c++) if (first < HEAD_V) result[first + c] = sums[i][c] * gain;
    }
    if (slice == 0) RESULT_LSE(split, token, head) = total > 0 ? (top - HEADROOM + log2(total)) * LN_2 : -INFINITY;
}
