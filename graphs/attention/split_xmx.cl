// Decode attention (flash decoding) on XMX, Intel's matrix units. The kernel is `attention_split_xmx`, at the end.
//
// A row is one query and one head. A work-group takes all rows of one sequence that share a KV head, at most eight,
// over one split of the keys. It writes an output and a log-sum-exp for each row, and merge.cl joins the splits.
//
// `matrix_mad(a, b, sums)` multiplies an A operand of 8 x 16 by a B operand of 16 x LANES, and a lane holds one column
// of B and of the sums. K and V go from the cache to XMX through registers alone. A lane reads one key, a sub-block of
// 32 channels at a time, and each sub-block is read once for all rows. For each BLOCK_N keys there are three steps:
//   1. compute_scores: sub-groups share out the keys. K's codes are B as they stand. Q is A, as 16-bit integers that
//      take one product for each of their two bytes. Against an FP16 K, Q is the sum of two FP16 numbers.
//   2. softmax_step: sub-group n turns the scores of row n into FP16 weights, in base 2.
//   3. accumulate_values: a sub-group has one sub-block of V's channels as A, in FP16. The weights are B, so that each
//      lane sums one row.
//
// A centred cache type (kv4, kv3, kv2) stores a row as its difference from the mean of its page, the centre. Step 1
// multiplies only the differences, and Q times the centre is added in step 2.
//
// Intel's compiler shapes this code in two ways. REPEAT(i, n, statement) unrolls a loop in the preprocessor, since
// arrays stay in registers only if their indices are constants. It also compiles the steps from n to 15, hence `i % 8`.
// And `zero` is a 0 that the compiler cannot see through, which stops it from hoisting so much that registers spill.
//
// Constants from Python:
//   WORK_ITEMS, LANES      the sizes of a work-group and of a sub-group
//   BLOCK_N                the number of keys in a step of softmax
//   HAS_SOFTCAP, HAS_BIAS  whether scores have a softcap, and whether they have a bias or ALiBi
//   K_IS_HALF, V_IS_HALF   whether the cache holds FP16, not quantized blocks
//   HEAD_V, PADDED_K       the head size of V, and that of K rounded up to 16
//   k_..., v_...           the cache's formats. k_tile_SUB_BLOCKS is the number of sub-blocks in a row of K.
//   k_TWICE_ZERO_POINT     twice the code that stands for 0 in K, or 0 if the format has no such fixed point

#define ROWS 8
#define SUB_GROUPS (WORK_ITEMS / LANES)
// This many sub-groups have the same sub-block of V, and share out the keys.
#define V_SHARES (SUB_GROUPS / v_tile_SUB_BLOCKS)
#define V_CHANNELS (32 * v_tile_SUB_BLOCKS)
// A lane holds this many of an A operand's 16 columns, which are keys in step 3.
#define KEYS_PER_LANE (16 / LANES)
// The padding makes the rows of weights start in different banks of local memory.
#define WEIGHTS_PITCH (BLOCK_N + 16)
// This many sub-blocks of K are loaded together, so that their latencies overlap.
#define SUB_BLOCKS_AT_ONCE (LANES / 4)
// This is the largest integer that a signed high byte and a signed low byte can hold.
#define Q_MAX 32639
// In softmax, a lane has this many vectors of eight keys.
#define SCORE_VECTORS (BLOCK_N / LANES / 8)
// A row of an A operand is 32 bytes: 16 halves, or one byte each of 32 integers.
#define Q_OPERANDS (K_IS_HALF ? PADDED_K / 16 : k_tile_SUB_BLOCKS)
#define HIGH_PART 0
#define LOW_PART 1

// The rows of Q, as A operands.
typedef struct {
    ushort operands[Q_OPERANDS][2][ROWS][16] ALIGNED;
    float sub_block_sums[k_tile_SUB_BLOCKS][ROWS] ALIGNED;  // These multiply the offsets of K's codes.
} Queries;

// A sub-group writes one row of `q`. Returns the factor by which that row's products must be multiplied.
INLINE float load_query(global const float *query, int row, local Queries *q) {
    float absmax = 0;
    float nan_unless_finite = 0;
    for (int i = LANE; i < PADDED_K; i += LANES) {
        absmax = fmax(absmax, fabs(query[i]));
        nan_unless_finite += 0 * query[i];
    }
    absmax = fmax(sub_group_reduce_max(absmax), 0x1p-100f);
    const float inverse_scale = K_IS_HALF ? power_of_two(fp16_scale_exponent(absmax, -120, 120)) : Q_MAX / absmax;
    NO_UNROLL
    for (int operand = 0; operand < Q_OPERANDS; operand++) {
        local ushort *high = q->operands[operand][HIGH_PART][row];
        local ushort *low = q->operands[operand][LOW_PART][row];
#if K_IS_HALF
        for (int i = LANE; i < 16; i += LANES) {
            const float value = query[16 * operand + i] * inverse_scale;
            vstore_half(value, i, (local half *)high);
            vstore_half(value - vload_half(i, (local half *)high), i, (local half *)low);
        }
#else
        float sum = 0;
        for (int i = LANE; i < 32; i += LANES) {
            const int value = convert_int_sat_rte(query[32 * operand + i] * inverse_scale);
            ((local char *)high)[i] = (value + 128) >> 8;
            ((local char *)low)[i] = value;
            sum += value;
        }
        sum = sub_group_reduce_add(sum);
        if (LANE == 0) {
            q->sub_block_sums[operand][row] = sum;
        }
#endif
    }
    // Integers have no NaN, so the factor carries one.
    return 1 / inverse_scale + sub_group_reduce_add(nan_unless_finite);
}

INLINE xmx_a_t q_operand(local const Queries *q, int operand, int part) {
    return load_local_a(q->operands[operand][part][0]);
}

// Adds the products of all eight rows with sub-block `index` of this lane's key.
INLINE float8 add_sub_block(k_tile_SubBlock sub_block, int index, local const Queries *q, float8 scores) {
#if K_IS_HALF
    REPEAT(i, 2, {
        if (i == 0 || !sub_block.is_short) {
            const int8 k = as_int8(vload8(0, k_tile_sub_block_words(sub_block, i)));
            const xmx_a_t q_high = q_operand(q, 2 * index + i, HIGH_PART);
            scores = matrix_mad(q_operand(q, 2 * index + i, LOW_PART), k, scores);
            scores = matrix_mad(q_high, k, scores);
        }
    });
    return scores;
#else
    // Codes with a fixed zero point are shifted to the top of their bytes. Flipping the top bit then subtracts the zero
    // point, so they need no offset. A zero point that lies between two codes also sets the bit below the code.
    const int shift = k_TWICE_ZERO_POINT ? 8 - k_CODE_BITS : 0;
    const uint half_code = k_TWICE_ZERO_POINT % 2 << shift >> 1;
    const uint flipped_bits = k_TWICE_ZERO_POINT ? (0x80 | half_code) * 0x01010101u : 0;
    const int8 k = as_int8(sub_block.bytes << shift ^ flipped_bits);
    const int8 high_dots = byte_matrix_mad(q_operand(q, index, HIGH_PART), k, 0);
    const int8 dots = byte_matrix_mad(q_operand(q, index, LOW_PART), k, high_dots * 256);
    scores = fma(convert_float8(dots), sub_block.step * (1.0f / (1 << shift)), scores);
    if (k_SIGNED_CODES || k_TWICE_ZERO_POINT) {
        return scores;
    }
    return fma(vload8(0, q->sub_block_sums[index]), sub_block.offset, scores);
#endif
}

// This is computed afresh at each use. From one variable, the compiler would make slower address arithmetic.
INLINE int sub_block_index(int batch, int i) {
    return batch * SUB_BLOCKS_AT_ONCE + i;
}

// Step 1. Returns the products of all eight rows with this lane's key.
INLINE float8 compute_scores(KeyTile tile, local const Queries *q, int zero) {
    float8 scores = 0;
    const int first_batch = k_tile_SUB_BLOCKS > SUB_BLOCKS_AT_ONCE ? zero : 0;
    NO_UNROLL
    for (int batch = first_batch; batch * SUB_BLOCKS_AT_ONCE < k_tile_SUB_BLOCKS; batch++) {
        REPEAT(i, SUB_BLOCKS_AT_ONCE, {
            if (k_tile_SUB_BLOCKS % SUB_BLOCKS_AT_ONCE == 0 || sub_block_index(batch, i) < k_tile_SUB_BLOCKS) {
                const k_tile_SubBlock k =
                    k_tile_read_sub_block(tile.rows.k, tile.rows.k_centring, tile.key, sub_block_index(batch, i), true);
                scores = add_sub_block(k, sub_block_index(batch, i), q, scores);
            }
        });
    }
    return scores;
}

// In `centre_score`, the lanes take turns to multiply four channels, and each lane has this many turns.
#define CENTRE_TURNS ((PADDED_K / 4 + LANES - 1) / LANES)

INLINE float add_centre_turn(global const float *query, global const half *centre, int turn, float sum) {
    const int four = turn * LANES + LANE;
    if (PADDED_K / 4 % LANES == 0 || four < PADDED_K / 4) {
        sum += dot(vload4(four, query), vload_half4(four, centre));
    }
    return sum;
}

// Returns one row of Q times the centre of the page in which `tile` lies.
INLINE float centre_score(global const float *query, KeyTile tile) {
    global const half *centre = tile.rows.k_centring.centre;
    float sum = 0;
    // One REPEAT has at most 16 steps.
    REPEAT(turn, MIN(CENTRE_TURNS, 16), sum = add_centre_turn(query, centre, turn, sum));
    REPEAT(turn, CENTRE_TURNS - 16, sum = add_centre_turn(query, centre, 16 + turn, sum));
    return sub_group_reduce_add(sum);
}

// A sub-group's row and its softmax state. The lanes' `row_sum`s are added up at the end.
typedef struct {
    int query;
    int head;
    KeyRange visible;
    float q_factor;  // This turns a product into a score in base 2.
    float row_max;
    float row_sum;
} Row;

// In softmax, element `i` of a lane's vector `n` is the key with this number plus the lane's. Each vector is thus a
// column of an 8 x 16 matrix, which one block write can store.
INLINE int softmax_key(int n, int i) {
    return n / KEYS_PER_LANE * 128 + n % KEYS_PER_LANE * LANES + 16 * i;
}

// Step 2, for the keys from `start` on. `products`, `centre_scores`, `weights` and `rescale_out` are those of this row.
// `has_centre` is 1 for each key that is stored relative to the centre, and 0 for the others.
INLINE void softmax_step(Row *row, ScoreRules rules, Segment segment, int start, int zero, local const float *products,
                         local const float *has_centre, local const float *centre_scores, local ushort *weights,
                         local float *rescale_out) {
    const int lane = LANE + zero;
    local const float *lane_products = products + lane;
    // A key before the visible range wraps around to a huge number, so one comparison tests both ends.
    const uint n_visible = max(row->visible.end - row->visible.first, 0);
    const uint past_first = start + lane - row->visible.first;
    float8 scores[SCORE_VECTORS];
    float lane_max = -INFINITY;
    UNROLL
    for (int n = 0; n < SCORE_VECTORS; n++) {
        REPEAT(i, 8, scores[n][i % 8] = lane_products[softmax_key(n, i)] * row->q_factor);
        if (k_CENTRED) {
            REPEAT(i, 8, {
                const int key = softmax_key(n, i);
                scores[n][i % 8] += has_centre[lane + key] * centre_scores[key / CENTRED_PAGE_SIZE];
            });
        }
        if (HAS_SOFTCAP) {
            scores[n] = softcap8(scores[n], rules.softcap * LOG2_E);
        }
        REPEAT(i, 8, {
            const int key = softmax_key(n, i);
            const bool is_visible = past_first + key < n_visible;
            if (HAS_BIAS && is_visible) {
                scores[n][i % 8] += LOG2_E * score_bias(rules, segment, row->query, row->head, start + lane + key);
            }
            scores[n][i % 8] = is_visible ? scores[n][i % 8] : -INFINITY;
        });
        lane_max = fmax(lane_max, max8(scores[n]));
    }

    const float new_max = fmax(row->row_max, fp16_softmax_max(sub_group_reduce_max(lane_max)));
    const float rescale = native_exp2(row->row_max - new_max);
    row->row_max = new_max;
    row->row_sum *= rescale;
    if (LANE == 0) {
        *rescale_out = rescale;
    }
    UNROLL
    for (int n = 0; n < SCORE_VECTORS; n++) {
        const float8 p = native_exp2(scores[n] - new_max);
        row->row_sum += sum8(p);
        write_a_column(weights + softmax_key(n, 0), lane, as_ushort16(convert_half16((float16)(p, p))).lo);
    }
}

// A lane's sums of 32 channels for its row. FP16 cannot hold every value, so V is multiplied by 2^exponent. The
// exponent falls when larger values come, and the sums are scaled down with it.
typedef struct {
    float8 sums[4];
    int exponent;
} Accumulator;
#define FIRST_EXPONENT (V_IS_HALF ? 0 : 40)

// Dequantizes the first or second 16 channels of a sub-block to FP16.
INLINE ushort16 v_halves(v_tile_SubBlock sub_block, int part, float factor) {
    return as_ushort16(convert_half16(v_tile_sub_block_values(sub_block, part, factor)));
}

// Step 3, for 16 keys. `v` has this lane's KEYS_PER_LANE keys, and `weights` the 16 FP16 weights of this lane's row.
INLINE void accumulate_values(const v_tile_SubBlock *v, int8 weights, Accumulator *acc) {
    if (!V_IS_HALF) {
        const float bound = fmax(v_tile_sub_block_bound(v[0]), v_tile_sub_block_bound(v[KEYS_PER_LANE - 1]));
        const int exponent = fp16_scale_exponent(sub_group_reduce_max(bound), -40, FIRST_EXPONENT);
        if (exponent < acc->exponent) {
            REPEAT(i, 4, acc->sums[i % 4] *= power_of_two(exponent - acc->exponent));
            acc->exponent = exponent;
        }
    }
    const float factor = V_IS_HALF ? 1 : power_of_two(acc->exponent);
    UNROLL
    for (int part = 0; part < 2; part++) {
        // `a` is two A operands, each of eight channels.
#if LANES == 16
        const short16 a = as_short16(v_halves(v[0], part, factor));
#else
        const ushort16 even_key = v_halves(v[0], part, factor);
        const ushort16 odd_key = v_halves(v[1], part, factor);
        int16 a;
        REPEAT(i, 16, a[i] = as_int((ushort2)(even_key[i], odd_key[i])));
#endif
        acc->sums[2 * part] = matrix_mad(a.lo, weights, acc->sums[2 * part]);
        acc->sums[2 * part + 1] = matrix_mad(a.hi, weights, acc->sums[2 * part + 1]);
    }
}

// The kernel's `scratch` holds the products as [row][key], and at the end the sums of V as [share][row][channel].
INLINE local float *products_of(local float *scratch, int row) {
    return scratch + BLOCK_N * row;
}

INLINE local float *sums_of(local float *scratch, int share, int row) {
    return scratch + V_CHANNELS * (ROWS * share + row);
}

WORK_GROUP_SIZE(WORK_ITEMS)
kernel void attention_split_xmx(POOL_PARAMETERS, CALL_PARAMETERS, RESULT_PARAMETERS, LAUNCH_PARAMETERS) {
    local Queries q;
    local float scratch[ROWS * MAX(BLOCK_N, V_SHARES * V_CHANNELS)] ALIGNED;
    local ushort weights[ROWS][WEIGHTS_PITCH] ALIGNED;
    local float rescale[ROWS];
    local float centre_scores[ROWS][BLOCK_N / CENTRED_PAGE_SIZE];
    local float has_centre[k_CENTRED ? BLOCK_N : 1];
    const ScoreRules rules = {causal, window, has_bias, has_alibi, softcap, biases, slopes};
    const Results results = {out, out_stride, lse, n_tokens, n_heads};
    const Work work = find_work(get_group_id(0), n_splits, has_first_split, n_kv_heads);
    const int gqa_ratio = n_heads / n_kv_heads;
    const Segment segment = segment_of_split(segments, n_segments, work.unit, work.split, n_splits);
    const KeyRange all_keys = {segment.first_key, segment.length};
    const KeyRange keys = keys_of_launch(all_keys, launch, n_launches, work.split, n_splits, 16);
    const KeySource source = {THE_POOL, pages, segment.pages_offset, work.kv_head, keys};

    // Sub-group n has the softmax and the result of row n, and lane n has its sums of V.
    // Spare sub-groups and lanes repeat the last row.
    const int n_rows = segment.n_rows * gqa_ratio;
    const int group_row = min(SUB_GROUP, n_rows - 1);
    const int lane_row = min(LANE, n_rows - 1);
    if (!n_rows) {
        return;
    }
    const int query = group_row / gqa_ratio;
    const int head = work.kv_head * gqa_ratio + group_row % gqa_ratio;
    const int token = segment.first_row + query;
    Row row = {query, head, intersect(visible_keys(rules, segment, query), keys), score_scale * LOG2_E, NO_SCORE, 0};
    if (SUB_GROUP < ROWS) {
        row.q_factor *= load_query(query_row(queries, n_heads, token, head), SUB_GROUP, &q);
    }
    const int v_sub_block = SUB_GROUP % v_tile_SUB_BLOCKS;
    const int v_share = SUB_GROUP / v_tile_SUB_BLOCKS;
    Accumulator acc = {{0, 0, 0, 0}, FIRST_EXPONENT};
    BARRIER;

    const int alignment = k_CENTRED ? CENTRED_PAGE_SIZE : 16;
    NO_UNROLL
    for (int start = keys.first & -alignment; start < keys.end && keys.first < keys.end; start += BLOCK_N) {
        const int n_keys = min(BLOCK_N, keys.end - start);
        const int zero = OPAQUE_ZERO(start);

        // Step 1: Q times K.
        NO_UNROLL
        for (int first = SUB_GROUP * LANES; first < n_keys; first += WORK_ITEMS) {
            const KeyTile tile = key_tile_at(source, start + (first & ~15), first % 16 + LANE);
            prefetch_rows(tile.rows.v, V_ROW_BYTES, 0, 1);
            const float8 products = compute_scores(tile, &q, zero);
            REPEAT(i, ROWS, products_of(scratch, i)[first + LANE + zero] = products[i % ROWS]);
            if (k_CENTRED) {
                has_centre[first + LANE] = centre_weight(vload_half(tile.key, tile.rows.k_centring.step));
            }
        }
        if (k_CENTRED && SUB_GROUP < n_rows) {
            NO_UNROLL
            for (int first = 0; first < n_keys; first += CENTRED_PAGE_SIZE) {
                global const float *q_row = query_row(queries, n_heads, token, head) + zero;
                const float score = centre_score(q_row, key_tile_at(source, start + first, 0)) * score_scale * LOG2_E;
                if (LANE == 0) {
                    centre_scores[group_row][first / CENTRED_PAGE_SIZE] = score;
                }
            }
        }
        BARRIER;

        // Step 2: softmax.
        if (SUB_GROUP < n_rows) {
            softmax_step(&row, rules, segment, start, zero, products_of(scratch, group_row), has_centre,
                         centre_scores[group_row], weights[group_row], rescale + group_row);
        }
        BARRIER;

        // Step 3: the weights times V.
        REPEAT(i, 4, acc.sums[i % 4] *= rescale[lane_row]);
        NO_UNROLL
        for (int first = 16 * v_share; first < n_keys && v_share < V_SHARES; first += 16 * V_SHARES) {
            v_tile_SubBlock v[KEYS_PER_LANE];
            UNROLL
            for (int i = 0; i < KEYS_PER_LANE; i++) {
                const KeyTile tile = key_tile_at(source, start + first, KEYS_PER_LANE * LANE + i);
                v[i] = v_tile_read_sub_block(tile.rows.v, tile.rows.v_centring, tile.key, v_sub_block, true);
            }
            accumulate_values(v, *(local const int8 *)(weights[lane_row] + first), &acc);
        }
    }

    // The sums pass through local memory, from the lanes that have them to the sub-group that writes their row.
    if (LANE < n_rows && v_share < V_SHARES) {
        REPEAT(i, 4, {
            const float8 sums = acc.sums[i % 4] * power_of_two(-acc.exponent);
            vstore8(sums, i, sums_of(scratch, v_share, LANE) + 32 * v_sub_block);
        });
    }
    const float row_sum = sub_group_reduce_add(row.row_sum);
    const float earlier = earlier_lse(results, launch, work.split, token, head);
    const Normalizer normalizer = join_launches(row.row_max, row_sum, earlier);
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    if (SUB_GROUP >= n_rows) {
        return;
    }
    global float *result = result_row(results, work.split, token, head);
    for (int channel = LANE; channel < HEAD_V; channel += LANES) {
        float sum = 0;
        for (int share = 0; share < V_SHARES; share++) {
            sum += sums_of(scratch, share, group_row)[channel];
        }
        const float added = sum * normalizer.acc_factor;
        const float kept = launch ? result[channel] * normalizer.earlier_factor : 0;
        result[channel] = added + kept;
    }
    if (LANE == 0) {
        *result_lse(results, work.split, token, head) = normalizer.lse;
    }
}
