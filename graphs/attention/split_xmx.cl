// Decode attention on XMX. A work-group is all rows of one sequence that share a KV head (a row is a query and a head;
// at most eight), over one split of the keys. It takes KEYS keys at a time in three steps. K and V go from the cache
// to XMX through registers alone, a key to a lane, and each run of them is read once for all rows.
//   1. Sub-groups share out the keys. K's codes are the B operand as they stand, and Q is A, in 16-bit integers that
//      take a product for each of their two bytes. Against an FP16 K, Q is the sum of two halves.
//   2. Sub-group n turns the scores of row n into FP16 weights. Scores are in base 2.
//   3. A sub-group has one run of V's channels, as the A operand in FP16. The weights are B, so a lane sums one row.
#define ROWS 8
#define SUB_GROUPS (ITEMS / LANES)
#define V_SHARES (SUB_GROUPS / v_tile_SUB_BLOCKS)  // sub-groups that have the same run, and share out the keys
#define PADDED_RUNS (32 * v_tile_SUB_BLOCKS)
#define KEYS_A_LANE (16 / LANES)            // of an A operand
#define WEIGHTS_PITCH (KEYS + 16)           // so that rows start in different banks
#define RUNS_AT_ONCE (LANES / 4)            // of K, so that their loads wait together
#define LARGEST_Q 32639                     // that two signed bytes hold

// In softmax a lane has COLUMNS times eight keys. Those of lane 0 are KEY(column, i).
#define COLUMNS (KEYS / LANES / 8)
#define KEY(n, i) ((n) / KEYS_A_LANE * 128 + (n) % KEYS_A_LANE * LANES + 16 * (i))

// A operands for the high and the low part of Q, each of 32 bytes a row.
#define Q_OPERANDS (K_IS_HALF ? PADDED_K / 16 : k_tile_SUB_BLOCKS)
typedef struct { ushort parts[Q_OPERANDS][2][ROWS][16] ALIGNED; float run_sums[k_tile_SUB_BLOCKS][ROWS] ALIGNED; } Queries;

// A sub-group prepares one row, and gets the factor that its scores need.
INLINE float load_query(global const float *query, int row, local Queries *q) {
    float peak = 0, poison = 0;
    for (int i = LANE; i < PADDED_K; i += LANES) peak = fmax(peak, fabs(query[i])), poison += 0 * query[i];
    peak = fmax(sub_group_reduce_max(peak), 0x1p-100f);
    const float gain = K_IS_HALF ? power_of_two(fp16_scale_exponent(peak, -120, 120)) : LARGEST_Q / peak;
    NO_UNROLL for (int operand = 0; operand < Q_OPERANDS; operand++) {
        local ushort *high = q->parts[operand][0][row], *low = q->parts[operand][1][row];
#if K_IS_HALF
        for (int i = LANE; i < 16; i += LANES) {
            const float value = query[16 * operand + i] * gain;
            vstore_half(value, i, (local half *)high);
            vstore_half(value - vload_half(i, (local half *)high), i, (local half *)low);
        }
#else
        float sum = 0;
        for (int i = LANE; i < 32; i += LANES) {
            const int value = convert_int_sat_rte(query[32 * operand + i] * gain);
            ((local char *)high)[i] = (value + 128) >> 8, ((local char *)low)[i] = value, sum += value;
        }
        sum = sub_group_reduce_add(sum);
        if (LANE == 0) q->run_sums[operand][row] = sum;
#endif
    }
    return 1 / gain + sub_group_reduce_add(poison);  // integers have no NaN, so the factor carries it
}

INLINE float8 add_scores(k_tile_SubBlock run, int index, local const Queries *q, float8 scores) {
#define Q_PART(operand, part) load_local_a(q->parts[operand][part][0])
#if K_IS_HALF
    REPEAT(i, 2, if (i == 0 || !run.short_run) {
        const int8 k = as_int8(vload8(0, k_tile_sub_block_words(run, i)));
        scores = matrix_mad(Q_PART(2 * index + i, 0), k, matrix_mad(Q_PART(2 * index + i, 1), k, scores));
    });
    return scores;
#else
    // Codes around a middle become signed at the top of their bytes, and need no offset.
    const int shift = k_TWICE_ZERO_POINT ? 8 - k_CODE_BITS : 0;
    const uint flipped = k_TWICE_ZERO_POINT ? (0x80 | k_TWICE_ZERO_POINT % 2 << shift >> 1) * 0x01010101u : 0;
    const int8 k = as_int8(run.bytes << shift ^ flipped), high = byte_matrix_mad(Q_PART(index, 0), k, 0);
    scores = fma(convert_float8(byte_matrix_mad(Q_PART(index, 1), k, high * 256)), run.step * (1.0f / (1 << shift)), scores);
    return k_SIGNED_CODES || k_TWICE_ZERO_POINT ? scores : fma(vload8(0, q->run_sums[index]), run.offset, scores);
#endif
}

INLINE float8 score(KeyTile strip, local const Queries *q, int zero) {
    float8 scores = 0;
    NO_UNROLL for (int turn = k_tile_SUB_BLOCKS > RUNS_AT_ONCE ? zero : 0; turn * RUNS_AT_ONCE < k_tile_SUB_BLOCKS; turn++) {
#define INDEX (turn * RUNS_AT_ONCE + i)
        REPEAT(i, RUNS_AT_ONCE, if (k_tile_SUB_BLOCKS % RUNS_AT_ONCE == 0 || INDEX < k_tile_SUB_BLOCKS)
                                    scores = add_scores(k_tile_read_sub_block(strip.rows.k, strip.rows.k_centring, strip.key, INDEX, true), INDEX, q, scores));
    }
    return scores;
}

// What a centred type's codes leave out of all scores of a group.
INLINE float centre_score(global const float *query, KeyTile strip) {
    float sum = 0;
#define ADD_FOURS(first) REPEAT(i, MIN((PADDED_K / 4 + LANES - 1) / LANES - first, 16), const int at = (first + i) * LANES + LANE; \
                                if (PADDED_K / 4 % LANES == 0 || at < PADDED_K / 4) sum += dot(vload4(at, query), vload_half4(at, strip.rows.k_centring.centre)))
    ADD_FOURS(0) ADD_FOURS(16)
    return sub_group_reduce_add(sum);
}

// FP16 cannot hold every value, so V is scaled by 2^shift, which falls as larger values come, and the sums with it.
typedef struct { float8 sums[4]; int shift; } Values;
#define FIRST_SHIFT (V_IS_HALF ? 0 : 40)

INLINE void add_values(const v_tile_SubBlock *runs, int8 weights, Values *values) {
    if (!V_IS_HALF) {
        const float bound = fmax(v_tile_sub_block_bound(runs[0]), v_tile_sub_block_bound(runs[KEYS_A_LANE - 1]));
        const int shift = fp16_scale_exponent(sub_group_reduce_max(bound), -40, FIRST_SHIFT);
        if (shift < values->shift) {
            REPEAT(i, 4, values->sums[i % 4] *= power_of_two(shift - values->shift));
            values->shift = shift;
        }
    }
    const float factor = V_IS_HALF ? 1 : power_of_two(values->shift);
    UNROLL for (int part = 0; part < 2; part++) {
#define HALVES(key) as_ushort16(convert_half16(v_tile_sub_block_values(runs[key], part, factor)))
#if LANES == 16
        const short16 a = as_short16(HALVES(0));
#else
        const ushort16 even = HALVES(0), odd = HALVES(1);
        int16 a;
        REPEAT(i, 16, a[i] = as_int((ushort2)(even[i], odd[i])));
#endif
        values->sums[2 * part] = matrix_mad(a.lo, weights, values->sums[2 * part]);
        values->sums[2 * part + 1] = matrix_mad(a.hi, weights, values->sums[2 * part + 1]);
    }
}

WORK_GROUP_SIZE(ITEMS)
kernel void attention_split_xmx(POOL_PARAMETERS, CALL_PARAMETERS, RESULT_PARAMETERS, ROUND_PARAMETERS) {
    local Queries q;
    local float shared[ROWS * MAX(KEYS, V_SHARES * PADDED_RUNS)] ALIGNED;  // scores, and at the end the sums of V
#define SCORES(row) (shared + KEYS * (row))
#define SUMS(share, row) (shared + PADDED_RUNS * (ROWS * (share) + (row)))
    local ushort weights[ROWS][WEIGHTS_PITCH] ALIGNED;
    local float fades[ROWS], centre_scores[ROWS][KEYS / CENTRED_PAGE_SIZE], shares[k_CENTRED ? KEYS : 1];  // of its centre, in each key
    const int task = get_group_id(0), split = task % ALL_SPLITS, kv_head = task / ALL_SPLITS % n_kv_heads, group = n_heads / n_kv_heads;
    const Segment segment = OWN_SEGMENT(task / ALL_SPLITS / n_kv_heads);
    const Span keys = OWN_SHARE(((Span){segment.first_key, segment.length}), 16);
#define STRIP(at, key) find_key_tile(THE_POOL, pages + segment.pages_offset, kv_head, at, key, keys.first, keys.end)

    // Softmax and the result of row n belong to sub-group n. Spare rows and lanes repeat the last row.
    const int n_rows = segment.n_rows * group, row = min(SUB_GROUP, n_rows - 1), lane_row = min(LANE, n_rows - 1);
    if (!n_rows) return;
    const int query = row / group, head = kv_head * group + row % group, token = segment.first_row + query;
    Span seen = visible_keys(THE_RULES, segment, query);
    seen = (Span){max(seen.first, keys.first), min(seen.end, keys.end)};
#define OWN_QUERY (queries + ((size_t)token * n_heads + head) * PADDED_K)
    float q_factor = score_scale * LOG2_E, top = NO_SCORE, total = 0;
    if (SUB_GROUP < ROWS) q_factor *= load_query(OWN_QUERY, SUB_GROUP, &q);
    const int v_run = SUB_GROUP % v_tile_SUB_BLOCKS, v_share = SUB_GROUP / v_tile_SUB_BLOCKS;
    Values values = {{0, 0, 0, 0}, FIRST_SHIFT};
    BARRIER;

    NO_UNROLL for (int start = keys.first & -(k_CENTRED ? CENTRED_PAGE_SIZE : 16); start < keys.end && keys.first < keys.end; start += KEYS) {
        const int count = min(KEYS, keys.end - start), zero = OPAQUE_ZERO(start);
        NO_UNROLL for (int first = SUB_GROUP * LANES; first < count; first += ITEMS) {
            const KeyTile strip = STRIP(start + (first & ~15), first % 16 + LANE);
            prefetch_rows(strip.rows.v, V_ROW_BYTES, 0, 1);
            const float8 scores = score(strip, &q, zero);
            REPEAT(i, ROWS, SCORES(i)[first + LANE + zero] = scores[i % ROWS]);
            if (k_CENTRED) shares[first + LANE] = centre_weight(vload_half(strip.key, strip.rows.k_centring.step));
        }
        if (k_CENTRED && SUB_GROUP < n_rows)
            NO_UNROLL for (int first = 0; first < count; first += CENTRED_PAGE_SIZE) {
                const float of_centre = centre_score(OWN_QUERY + zero, STRIP(start + first, 0)) * score_scale * LOG2_E;
                if (LANE == 0) centre_scores[row][first / CENTRED_PAGE_SIZE] = of_centre;
            }
        BARRIER;

        if (SUB_GROUP < n_rows) {
            const int lane = LANE + zero;
            local const float *own = SCORES(row) + lane;
            const uint n_seen = max(seen.end - seen.first, 0), past_first = start + lane - seen.first;
            float8 scores[COLUMNS];
            float peak = -INFINITY;
            UNROLL for (int n = 0; n < COLUMNS; n++) {
                REPEAT(i, 8, scores[n][i % 8] = own[KEY(n, i)] * q_factor);
                if (k_CENTRED) REPEAT(i, 8, scores[n][i % 8] += shares[lane + KEY(n, i % 8)] * centre_scores[row][KEY(n, i % 8) / CENTRED_PAGE_SIZE]);
                if (SOFTCAP_USED) scores[n] = softcap8(scores[n], softcap * LOG2_E);
                REPEAT(i, 8, const bool visible = past_first + KEY(n, i) < n_seen;
                       if (OFFSETS_USED && visible) scores[n][i % 8] += LOG2_E * score_offset(THE_RULES, segment, query, head, start + lane + KEY(n, i));
                       scores[n][i % 8] = visible ? scores[n][i % 8] : -INFINITY);
                peak = fmax(peak, max8(scores[n]));
            }
            peak = fmax(top, weight_base(sub_group_reduce_max(peak)));
            const float fade = native_exp2(top - peak);
            top = peak, total *= fade;
            if (LANE == 0) fades[row] = fade;
            UNROLL for (int n = 0; n < COLUMNS; n++) {
                const float8 eight = native_exp2(scores[n] - top);
                total += sum8(eight);
                write_column(weights[row] + KEY(n, 0), lane, as_ushort16(convert_half16((float16)(eight, eight))).lo);
            }
        }
        BARRIER;

        REPEAT(i, 4, values.sums[i % 4] *= fades[lane_row]);
        NO_UNROLL for (int first = 16 * v_share; first < count && v_share < V_SHARES; first += 16 * V_SHARES) {
            v_tile_SubBlock runs[KEYS_A_LANE];
            UNROLL for (int i = 0; i < KEYS_A_LANE; i++) {
                const KeyTile strip = STRIP(start + first, KEYS_A_LANE * LANE + i);
                runs[i] = v_tile_read_sub_block(strip.rows.v, strip.rows.v_centring, strip.key, v_run, true);
            }
            add_values(runs, *(local const int8 *)(weights[lane_row] + first), &values);
        }
    }

    if (LANE < n_rows && v_share < V_SHARES)
        REPEAT(i, 4, vstore8(values.sums[i % 4] * power_of_two(-values.shift), i, SUMS(v_share, LANE) + 32 * v_run));
    const Joined joined = join_rounds(top, sub_group_reduce_add(total), EARLIER_LSE(token, head));
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    if (SUB_GROUP >= n_rows) return;
    global float *result = RESULT_ROW(split, token, head);
    for (int i = LANE; i < HEAD_V; i += LANES) {
        float sum = 0;
        for (int share = 0; share < V_SHARES; share++) sum += SUMS(share, row)[i];
        result[i] = sum * joined.gain + (round ? result[i] * joined.kept : 0);
    }
    if (LANE == 0) RESULT_LSE(split, token, head) = joined.lse;
}
