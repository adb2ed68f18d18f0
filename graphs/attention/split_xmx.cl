// Decode attention (flash decoding) on XMX, Intel's matrix units, for one query or a few.
//
// A row is one query and one head. A work-group takes up to ROWS rows of one sequence that share a KV head, over one
// split of the keys. It writes an output and a log-sum-exp for each row, and merge.cl joins the splits. Its sub-groups
// form row groups, which split_tiles.cl describes.
//
// K and V go from the cache to XMX through registers alone. For each BLOCK_N keys, a row group takes three steps:
//   1. split_scores.cl: its sub-groups share out the keys, and multiply them by Q.
//   2. split_softmax.cl: its lanes share out the products, and turn them into 16-bit weights.
//   3. split_values.cl: its sub-groups share out V's channels, and multiply them by the weights.
//
// FP16 cannot hold every value of a quantized V. So step 1 also finds the largest, and the other steps scale by a power
// of two that falls when larger values come.
//
// With SPARSE, this is the kernel of the `sparse` path, for prefill too. A work-group then takes one query, and the
// keys that it has chosen. sparse_slots.cl and sparse_tiles.cl say how it finds them.
//
// Constants from Python, beside those of the steps:
//   HEAD_V       the head size of V
//   GROUP_BYTES  the local memory that a row group may take

#define ROWS (ROW_GROUPS * GROUP_ROWS)
#define WORK_ITEMS (ROW_GROUPS * GROUP_SIZE * LANES)
#define SUMS_PITCH (32 * v_tile_SUB_BLOCKS + 4)
// The sparse kernel has the weights of V's centres in FP16, where four of the largest must fit.
#define MAX_V_EXPONENT (SPARSE && v_CENTRED ? 12 : 40)

// A row group's local memory. After the last keys, the sums of V pass through it to the lanes that write their row.
typedef union {
    struct {
        Queries q[Q_TILES];
        Lines lines;
        Weights weights;
#if SPARSE
        SlotMemory slots;
#endif
    };
    float sums[GROUP_BYTES / 4] ALIGNED;
} GroupMemory;
_Static_assert(sizeof(GroupMemory) == GROUP_BYTES && 4 * V_SHARES * GROUP_ROWS * SUMS_PITCH <= GROUP_BYTES,
               "Python has counted too little local memory");

INLINE local float *sums_of(local GroupMemory *memory, int share, int row) {
    return memory->sums + (share * GROUP_ROWS + row) * SUMS_PITCH;
}

// Step 1, for the LANES keys from slot `first` of the block on. Returns how large V is for this lane's key: a bound on
// its values, or its step if it is centred.
INLINE float score_keys(KeyBlock block, int first, int zero, local GroupMemory *memory) {
    const LaneKey found = find_lane_key(block, first, zero);
    const bool is_key = holds_key(block, first + LANE);
    const float v_step = is_key ? found.v_step : 0;
#if V_HAS_SCALES
    const float slot_bound = v_bound(found.rows.v, found.key);
    const float bound = is_key ? slot_bound : 0;
#else
    const float bound = fabs(v_step);
#endif

    local uint *lines = (local uint *)memory->lines.of_keys[(uint)first / LANES];
    if (IS_CENTRED) {
        const int tile = first >> 4;
        const int first_in_tile = LANES == 16 ? 0 : first & 15;
        float centre[MAX(CENTRE_LINES, 1)] = {0};
        UNROLL
        for (int n = 0; n < CENTRE_LINES; n++) {
            const int channel = is_in_head(centre_channel(tile, n)) ? centre_channel(tile, n) : 0;
            centre[n] = read_halves(found.rows.k_centring.centre + channel + first_in_tile);
        }
        const float4 four_lines = {centre_weight(found.k_step), centre_weight(v_step), v_step, centre[0]};
        write_floats(lines + LANES * K_HAS_CENTRE_LINE, four_lines.xyzwxyzw, 4);
        UNROLL
        for (int n = 1; n < CENTRE_LINES; n++) {
            lines[LANES * (FIRST_CENTRE_LINE + n) + LANE] = as_uint(centre[n]);
        }
    }
    float4 products[Q_TILES];
    multiply_key(found.rows.k, found.key, found.k_step, memory->q, zero, products);
    REPEAT(n, Q_TILES, products[n] = found.is_hidden ? -INFINITY : products[n]);
    UNROLL
    for (int n = 0; n < Q_TILES; n += 2) {
        write_floats(lines + 4 * LANES * n, (float8)(products[n], products[min(n + 1, Q_TILES - 1)]),
                     min(GROUP_ROWS - 4 * n, 8));
    }
    return bound;
}

// A cluster of TILES lanes adds up the shares of one row, and joins them with what earlier launches left in `result`.
INLINE void write_row(local GroupMemory *memory, int row, Normalizer normalizer, int launch, global float *result) {
    const int member = LANE % TILES;
    NO_UNROLL
    for (int first = 4 * member; first < HEAD_V; first += 4 * TILES) {
        float4 sums = 0;
        UNROLL
        for (int share = 0; share < V_SHARES; share++) {
            sums += *(local const float4 *)(sums_of(memory, share, row) + first);
        }
        UNROLL
        for (int i = 0; i < 4; i++) {
            sums[i] *= normalizer.acc_factor;
            if (launch && (HEAD_V % 4 == 0 || first + i < HEAD_V)) {
                sums[i] += result[first + i] * normalizer.earlier_factor;
            }
        }
        UNROLL
        for (int i = 0; i < 4; i++) {
            if (HEAD_V % 4 == 0 || first + i < HEAD_V) {
                result[first + i] = sums[i];
            }
        }
    }
}

// A sequence's rows take `n_row_blocks` neighbouring work-groups, which read the same keys at the same time.
WORK_GROUP_SIZE(WORK_ITEMS)
#if SPARSE
kernel void attention_sparse_xmx(POOL_PARAMETERS, CALL_PARAMETERS, BLOCK_PARAMETERS, RESULT_PARAMETERS,
                                 LAUNCH_PARAMETERS, QUERY_TASK_PARAMETERS) {
#else
kernel void attention_split_xmx(POOL_PARAMETERS, CALL_PARAMETERS, RESULT_PARAMETERS, LAUNCH_PARAMETERS,
                                int n_row_blocks) {
#endif
    local GroupMemory memories[ROW_GROUPS];
    local int v_peak;  // These are the bits of the largest V that step 1 has met.
    const ScoreRules rules = {causal, window, has_bias, has_alibi, softcap, biases, slopes};
    const Results results = {out, out_stride, lse, n_tokens, n_heads};
    const int gqa_ratio = n_heads / n_kv_heads;
#if SPARSE
    local ChosenEnds chosen_ends;
    const uint task = query_task(task_share);
    const Work work = find_query_work(task / n_row_blocks, n_splits, has_first_split, n_tokens);
    if (work.kv_head >= n_kv_heads) {
        return;
    }
    const Segment segment = segment_of_query(segments, n_segments, work, n_splits);
    const ChosenKeys chosen = find_chosen_keys(blocks + (size_t)work.unit * n_blocks, n_blocks, block_size,
                                               visible_keys(rules, segment, 0), &chosen_ends);
    const KeyRange keys = slots_of_launch(chosen, launch, n_launches, work.split, n_splits, BLOCK_ALIGNMENT);
#else
    const int task = get_group_id(0);
    const Work work = find_work(task / n_row_blocks, n_splits, has_first_split, n_kv_heads);
    const Segment segment = segment_of_split(segments, n_segments, work.unit, work.split, n_splits);
    const KeyRange all_keys = {segment.first_key, segment.length};
    const KeyRange keys = keys_of_launch(all_keys, launch, n_launches, work.split, n_splits, BLOCK_ALIGNMENT);
#endif
    const int block_first_row = task % n_row_blocks * ROWS;
    const int end_row = segment.n_rows * gqa_ratio;
    if (block_first_row >= end_row) {
        return;
    }

    // A row group with no rows only passes the barriers. Spare lanes repeat the last row's query.
    const int row_group = ROW_GROUPS == 1 ? 0 : (uint)SUB_GROUP / GROUP_SIZE;
    const int sub_group = SUB_GROUP & (GROUP_SIZE - 1);
    const int first_row = block_first_row + row_group * GROUP_ROWS;
    const int n_rows = min(end_row - first_row, GROUP_ROWS);
    local GroupMemory *memory = memories + row_group;
    const bool has_softmax = sub_group * (LANES / TILES) < n_rows;
    Row row;
    row.index = sub_group * (LANES / TILES) + (uint)LANE / TILES;
    const int row_number = min(first_row + row.index, end_row - 1);
    row.query = SPARSE ? 0 : row_number / gqa_ratio;
    row.head = work.kv_head * gqa_ratio + (SPARSE ? row_number : row_number % gqa_ratio);
    row.q = query_row(queries, n_heads, segment.first_row + row.query, row.head);
    row.visible = SPARSE ? keys : intersect(visible_keys(rules, segment, row.query), keys);
    row.q_factor = has_softmax ? load_query(row.q, score_scale * LOG2_E, row.index % 4, memory->q + row.index / 4) : 1;
    row.centre_scale = score_scale * LOG2_E / row.q_factor;
#if SPARSE && k_CENTRED
    if (has_softmax) {
        load_centre_query(row.q, row.centre_scale, row.index, &memory->slots);
    }
#endif
    row.row_max = NO_SCORE;
    row.row_sum = 0;

    const int v_sub_block = (uint)sub_group / V_SHARES;
    const int v_share = sub_group & (V_SHARES - 1);
    const bool has_values = n_rows > 0 && v_sub_block < v_tile_SUB_BLOCKS;
    float8 sums[4] = {0, 0, 0, 0};
    int v_exponent = MAX_V_EXPONENT;
    if (LOCAL_ID == 0) {
        v_peak = 0;
    }
    BARRIER;

    NO_UNROLL
    for (int start = keys.first & -BLOCK_ALIGNMENT; start < keys.end && keys.first < keys.end; start += BLOCK_N) {
        const int zero = OPAQUE_ZERO(start);
#if SPARSE
        const KeyBlock block =
            find_slot_block(THE_POOL, pages + segment.pages_offset, work.kv_head, start, chosen, &memory->slots);
#else
        const KeyBlock block = find_key_block(THE_POOL, pages + segment.pages_offset, work.kv_head, start, keys);
#endif
        // A centred page is taken whole.
        const int n_slots = n_rows > 0 ? min(BLOCK_N, (keys.end - start + BLOCK_ALIGNMENT - 1) & -BLOCK_ALIGNMENT) : 0;

        // Step 1: Q times K.
        float peak = 0;
        NO_UNROLL
        for (int first = sub_group * LANES + zero; first < n_slots; first += GROUP_SIZE * LANES) {
            peak = fmax(peak, score_keys(block, first, zero, memory));
        }
#if SPARSE && IS_CENTRED
        NO_UNROLL
        for (int first = sub_group * LANES + zero; first < n_slots / SLOTS_PER_CENTRE; first += GROUP_SIZE * LANES) {
            score_centres(block, first, zero);
        }
#endif
        if (!V_IS_FLOAT) {
            atomic_max(&v_peak, as_int(peak));
        }
        BARRIER;

        // Step 2: softmax.
        const int last_exponent = v_exponent;
        v_exponent = fp16_scale_exponent(as_float(v_peak), -MAX_V_EXPONENT, MAX_V_EXPONENT);
        if (has_softmax) {
            softmax_step(&row, rules, segment, block, v_exponent, zero, &memory->lines, &memory->weights);
        }
        BARRIER;

        // Step 3: the weights times V. Lane n sums row n.
        const int lane_row = min(LANE + zero, max(n_rows - 1, 0));
        const float lowering = V_HAS_SCALES ? power_of_two(v_exponent - last_exponent) : 1;
        const float rescale = memory->weights.rescale[lane_row] * lowering;
        REPEAT(i, 4, sums[i % 4] *= rescale);
        const int n_tiles = has_values ? n_slots >> 4 : 0;
        NO_UNROLL
        for (int tile = v_share * V_TILES_AT_ONCE + zero; tile < n_tiles; tile += V_SHARES * V_TILES_AT_ONCE) {
            add_tiles(block, tile, v_sub_block, power_of_two(v_exponent), &memory->weights, lane_row, sums);
        }
#if SPARSE && v_CENTRED
        NO_UNROLL
        for (int tile = v_share + zero; tile < n_tiles / SLOTS_PER_CENTRE; tile += V_SHARES) {
            add_centres(block, tile, v_sub_block, lane_row, sums);
        }
#endif
    }

    // These are computed again, so that they take no registers during the loop.
    const int same_number = row_number + OPAQUE_ZERO(n_heads);
    const int token = segment.first_row + (SPARSE ? 0 : same_number / gqa_ratio);
    const int head = work.kv_head * gqa_ratio + (SPARSE ? same_number : same_number % gqa_ratio);
    const float earlier = earlier_lse(results, launch, work.split, token, head);
    const Normalizer normalizer = join_launches(row.row_max, sum_over_tiles(row.row_sum), earlier);
    BARRIER;
    if (has_values && LANE < n_rows) {
        const float factor = V_HAS_SCALES ? power_of_two(-v_exponent) : 1;
        store_sums(sums, factor, v_sub_block, sums_of(memory, v_share, LANE));
    }
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    if (row.index >= n_rows) {
        return;
    }
    write_row(memory, row.index, normalizer, launch, result_row(results, work.split, token, head));
    if (LANE % TILES == 0) {
        *result_lse(results, work.split, token, head) = normalizer.lse;
    }
}
