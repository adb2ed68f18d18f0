// Flash attention for GPUs. A work-group is a block of rows that share one KV head (a row is a query and a head). It
// dequantizes KEYS keys at a time into local memory as FP16, and each sub-group takes them 16 at a time for LANES rows.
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
#define EACH_OUTPUT(statement) REPEAT(i, 2 * OWN_V, statement)
// The largest weight is 2^HEADROOM, which keeps small ones clear of FP16's denormals.
#define HEADROOM 14

typedef struct {
    ushort k[PIECES_K][KEYS][16] ALIGNED, v[KEYS / 16][PADDED_V][16] ALIGNED;
    float k_factor[KEYS], v_shift[KEYS], v_gain[KEYS];
} Opened;

// Neighbouring work-items take neighbouring keys, so that their writes to V's transpose fall side by side.
// A slot outside `keys` may hold anything, so the nearest real key stands in for it. It is masked either way.
INLINE void open_keys(Pool pool, global const int *pages, int head, int start, Span keys, int item, local Opened *opened) {
    const int j = item % KEYS, share = item / KEYS;
    KeyRows rows = rows_at(pool, pages, head, clamp(start + j, keys.first, keys.end - 1));
    int k_shift = K_IS_HALF ? 0 : half_shift(k_bound(rows.k, PADDED_K + (k_CODE_BITS ? 0 : HIDDEN_ZERO(pool.page_shift))), -60, 60);
    int v_shift = V_IS_HALF ? 0 : half_shift(v_bound(rows.v, PADDED_V + (v_CODE_BITS ? 0 : HIDDEN_ZERO(pool.page_shift))), -50, 30);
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
    REPEAT(i, OWN_K, q[i] = to_halves(vload16(min(slice * OWN_K + i, PIECES_K - 1), row) * power_of_two(shift)));
    return power_of_two(-shift);
}

INLINE float8 apply_rules(Rules rules, Segment segment, int query, int head, int first_key, Span seen, float8 scores) {
    if (rules.softcap != 0) scores = capped8(scores, rules.softcap * LOG2_E);
    if (rules.has_bias || rules.has_alibi)
        REPEAT(i, 8, if (first_key + i >= seen.first && first_key + i < seen.end)
                         scores[i % 8] += LOG2_E * score_offset(rules, segment, query, head, first_key + i));
    if (first_key >= seen.first && first_key + 8 <= seen.end) return scores;
    return COUNT16.lo + first_key >= seen.first && COUNT16.lo + first_key < seen.end ? scores : -INFINITY;
}

// Eight output channels from `first` on, of which only those below HEAD_V exist.
INLINE float8 load_channels(global const float *row, int first) {
    float8 values = 0;
    if (first + 8 <= HEAD_V) values = vload8(0, row + first);
    else if (first < HEAD_V) REPEAT(c, HEAD_V % 8, values[c % 8] = row[first + c]);
    return values;
}

INLINE void store_channels(float8 values, global float *row, int first) {
    if (first + 8 <= HEAD_V) vstore8(values, 0, row + first);
    else if (first < HEAD_V) REPEAT(c, HEAD_V % 8, row[first + c] = values[c % 8]);
}

INLINE float16 score(local const Opened *opened, int first, const int8 *q, int zero, int slice) {
    float8 low = 0, high = 0;
#define ADD_PIECE(sums, key) sums = matrix_mad(local_a(opened->k[slice * OWN_K + i][key]), q[i] | zero, sums)
    REPEAT(i, OWN_K, if (PIECES_K % SLICES == 0 || slice * OWN_K + i < PIECES_K) { ADD_PIECE(low, first); ADD_PIECE(high, first + 8); });
    return (float16)(low, high);
}

// Fading each sum right where XMX takes it keeps the compiler from holding two copies of them all. For the same reason
// a slice past the head's end is multiplied too.
INLINE void add_values(local const Opened *opened, int first, int8 weights, float fade, int slice, float8 *sums) {
    EACH_OUTPUT(sums[i] = matrix_mad(local_a(opened->v[first / 16][min(16 * slice * OWN_V + 8 * i, PADDED_V - 8)]), weights, sums[i] * fade));
}

// Long ranges of keys take `n_rounds` launches, to stay under the driver's watchdog. Each adds to the last one's result.
IN_GROUPS(ITEMS)
kernel void attention_tiled_gpu(POOL_PARAMETERS, CALL_PARAMETERS, RESULT_PARAMETERS, int n_blocks, int round, int n_rounds) {
    local Opened opened;
    local float4 partial[4][SLICES > 1 ? ITEMS : 1];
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

    float8 sums[2 * OWN_V];
    EACH_OUTPUT(sums[i] = 0);
    float top = NO_SCORE, total = 0;

    ROLLED for (int start = keys.first / KEYS * KEYS; start < keys.end && keys.first < keys.end; start += KEYS) {
        const int zero = XMX ? 0 : HIDDEN_ZERO(start - keys.first + KEYS);
        SYNC;
        open_keys(THE_POOL, pages + segment.pages_at, kv_head, start, keys, ITEM + zero, &opened);
        SYNC;
#if SLICES > 1
        const int first = 0;  // KEYS is 16
        float16 scores = working ? score(&opened, first, q, zero, slice) : 0;
        partial[0][ITEM] = scores.s0123, partial[1][ITEM] = scores.s4567, partial[2][ITEM] = scores.s89ab, partial[3][ITEM] = scores.scdef;
        SYNC;
        scores = 0;
        for (int i = HIDDEN_ZERO(page_shift), other = ITEM - slice * LANES; i < SLICES; i++, other += LANES)
            scores += (float16)(partial[0][other], partial[1][other], partial[2][other], partial[3][other]);
        if (working) {
#else
        ROLLED for (int first = 0; working && first < min(KEYS, keys.end - start); first += 16) {
            float16 scores = score(&opened, first, q, zero, slice);
#endif
            scores *= K_IS_HALF ? (float16)q_factor : vload16(0, opened.k_factor + first) * q_factor;
            scores.lo = apply_rules(rules, segment, query, head, start + first, seen, scores.lo);
            scores.hi = apply_rules(rules, segment, query, head, start + first + 8, seen, scores.hi);
            if (!V_IS_HALF) scores -= vload16(0, opened.v_shift + first);
            const float peak = fmax(top, largest16(scores)), fade = native_exp2(top - peak);
            const float16 weights = native_exp2(scores - peak + HEADROOM);
            top = peak, total = fma(total, fade, sum16(V_IS_HALF ? weights : weights * vload16(0, opened.v_gain + first)));
            add_values(&opened, first, to_halves(weights), fade, slice, sums);
        }
    }

    const float own = total > 0 ? top - HEADROOM + log2(total) : -INFINITY;
    const float earlier = round && real ? RESULT_LSE(split, token, head) * LOG2_E : -INFINITY;
    if (round) barrier(CLK_GLOBAL_MEM_FENCE);  // all slices have read it
    if (!real) return;
    const float highest = fmax(fmax(own, earlier), NO_SCORE), both = exp2(own - highest) + exp2(earlier - highest);
    const float gain = total > 0 ? exp2(own - highest) / both / total : 0, kept = both > 0 ? exp2(earlier - highest) / both : 0;
    global float *result = RESULT_ROW(split, token, head);
#define CHANNEL (16 * slice * OWN_V + 8 * i)
    EACH_OUTPUT(store_channels(sums[i] * gain + (round ? load_channels(result, CHANNEL) * kept : 0), result, CHANNEL));
    if (slice == 0) RESULT_LSE(split, token, head) = (highest + log2(both)) * LN_2;
}
