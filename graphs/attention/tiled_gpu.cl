// Flash attention for GPUs. A work-group is a block of rows that share one KV head (a row is a query and a head). It
// opens KEYS keys at a time into local memory as FP16, and each sub-group takes them 16 at a time for LANES rows.
// A lane is a row. K and V are the A operands of matrix_mad, and Q and the weights are B, so scores come out in the
// lane that needs them next: softmax has no step across lanes, and the weights never leave their registers.
// Where a head outgrows the registers, SLICES sub-groups share the rows. Each holds a slice of Q and of the output,
// and their products meet in local memory, where they share out the keys to turn the sums into scores.
//
// FP16 cannot hold every value, so each row of Q, K and V is scaled by a power of two. V's exponent joins its key's
// score, so that one large row costs the others no precision. Scores are in base 2.
#define BLOCK_ROWS (ITEMS / SLICES)
#define PIECES_K (PADDED_K / 16)
#define PIECES_V (PADDED_V / 16)
#define OWN_K ((PIECES_K + SLICES - 1) / SLICES)
#define OWN_V ((PIECES_V + SLICES - 1) / SLICES)
// Over Q or the sums. Unrolled, they stay in a GPU's registers, and keep the CPU's compiler busy for far longer.
#if ON_GPU
#define OVER_ARRAY REPEAT
#else
#define OVER_ARRAY(i, count, statement) NO_UNROLL for (int i = 0; i < count; i++) { statement; }
#endif
#define EACH_OUTPUT(statement) OVER_ARRAY(i, 2 * OWN_V, statement)
// Wide registers leave room to keep addresses and to load ahead, but not with compilers from before 2D loads.
#if LANES == 16 && (!ON_GPU || defined(cl_intel_subgroup_2d_block_io))
#define ROOMY 1
#else
#define ROOMY 0
#endif

typedef struct {
    ushort k[KEYS * 32 * k_tile_SUB_BLOCKS] ALIGNED;  // [piece of 16 values][key][value]
    ushort v[KEYS * 32 * v_tile_SUB_BLOCKS] ALIGNED;  // [step of 16 keys][channel][key]
    float k_factor[KEYS] ALIGNED, v_shift[KEYS], v_gain[KEYS];
    float k_bounds[KEYS][k_tile_SUB_BLOCKS] ALIGNED, v_bounds[KEYS][v_tile_SUB_BLOCKS] ALIGNED;
} Opened;
#define K_AT(piece, key) (opened->k + 16 * (KEYS * (piece) + (key)))
#define V_AT(step, channel) (opened->v + 16 * (32 * v_tile_SUB_BLOCKS * (step) + (channel)))

// To open keys, a lane is key `j`, and SHARES sub-groups deal out the runs of its rows. Each run is opened once.
#define SHARES (ITEMS / KEYS)
#define EACH_RUN(count) NO_UNROLL for (int run = share; run < count; run += SHARES)
#define OWN_RUNS(count, statement) { if (count <= SHARES) { const int run = share; if (count == SHARES || run < count) { statement; } } else EACH_RUN(count) { statement; } }

INLINE void bound_runs(KeyTile strip, int j, int share, local Opened *opened) {
    if (!K_IS_HALF) OWN_RUNS(k_tile_SUB_BLOCKS, opened->k_bounds[j][run] = k_tile_sub_block_bound(k_tile_read_sub_block(strip.rows.k, strip.rows.k_centring, strip.key, run, false)));
    if (!V_IS_HALF) OWN_RUNS(v_tile_SUB_BLOCKS, opened->v_bounds[j][run] = v_tile_sub_block_bound(v_tile_read_sub_block(strip.rows.v, strip.rows.v_centring, strip.key, run, false)));
}

INLINE float row_bound(local const float *bounds, const int n_runs) {
    float bound = bounds[0];
    REPEAT(i, n_runs - 1, bound = fmax(bound, bounds[i + 1]));
    REPEAT(i, n_runs - 17, bound = fmax(bound, bounds[i + 17]));
    return bound;
}

INLINE void open_k(k_tile_SubBlock run, float factor, local ushort *own) {
    REPEAT(part, 2, *(local int8 *)(own + 16 * KEYS * part) = to_halves(k_tile_sub_block_values(run, part, factor)));
}

INLINE void open_v(v_tile_SubBlock run, float factor, local ushort *channels, int j) {
    REPEAT(part, 2, const ushort16 halves = as_ushort16(convert_half16(v_tile_sub_block_values(run, part, factor)));
           write_column(channels + 256 * part, j % 16, halves.lo); write_column(channels + 256 * part + 128, j % 16, halves.hi));
}

INLINE void open_runs(KeyTile strip, int j, int step, int share, local Opened *opened) {
    const int k_shift = K_IS_HALF ? 0 : fp16_scale_exponent(row_bound(opened->k_bounds[j], k_tile_SUB_BLOCKS), -60, 60);
    const int v_shift = V_IS_HALF ? 0 : fp16_scale_exponent(row_bound(opened->v_bounds[j], v_tile_SUB_BLOCKS), -50, 30);
    if (share == 0) opened->k_factor[j] = power_of_two(-k_shift), opened->v_shift[j] = v_shift, opened->v_gain[j] = power_of_two(v_shift);
    // In the other order, kv3 spills on Alchemist.
    OWN_RUNS(v_tile_SUB_BLOCKS, open_v(v_tile_read_sub_block(strip.rows.v, strip.rows.v_centring, strip.key, run, true), power_of_two(v_shift), V_AT(step, 32 * run), j));
    OWN_RUNS(k_tile_SUB_BLOCKS, open_k(k_tile_read_sub_block(strip.rows.k, strip.rows.k_centring, strip.key, run, true), power_of_two(k_shift), K_AT(2 * run, j)));
}

// Returns the positive factor that its scores need. Without `zero`, the compiler would keep halves, and pack them for each use.
INLINE float load_query(global const float *row, float scale, int slice, int zero, int8 *q) {
    float peak = 0;
    NO_UNROLL for (int i = 0; i < PIECES_K; i++) peak = fmax(peak, max16(fabs(vload16(i, row))));
    int shift = fp16_scale_exponent(peak, -60, 60);
    OVER_ARRAY(i, OWN_K, q[i] = to_halves(vload16(min(slice * OWN_K + i, PIECES_K - 1), row) * copysign(power_of_two(shift), scale)) | zero);
    return MAX(FLT_MIN, power_of_two(-shift) * fabs(scale));
}

typedef struct { int query, head; float factor; Span seen, seen_by_all; } Row;

INLINE float16 mask(float16 x, const int count, int key, Row row) {
    float8 low = x.lo, high = x.hi;
    if (key < row.seen_by_all.first || key + count > row.seen_by_all.end) {
        const uint below = (1u << clamp(row.seen.first - key, 0, 16)) - 1, visible = (1u << clamp(row.seen.end - key, 0, 16)) - 1 & ~below;
        REPEAT(i, 8, low[i % 8] = visible & 1u << i ? low[i % 8] : -INFINITY; high[i % 8] = visible & 256u << i ? high[i % 8] : -INFINITY);
    }
    return (float16)(low, high);
}

// From the products of `count` keys, the first of which is number `first` of those opened at `start`, to their scores.
// Masking costs least before the row's factor, which is positive, but a softcap would undo it.
INLINE float16 apply_rules(float16 x, const int count, int start, int first, local const Opened *opened, Rules rules, Segment segment, Row row) {
    const int key = start + first;
#define OF_KEYS(values) (count == 16 ? vload16(0, values + first) : count == 8 ? vload8(0, values + first).s0123456701234567 : vload4(0, values + first).s0123012301230123)
    if (!K_IS_HALF) x *= OF_KEYS(opened->k_factor);
    if (!SOFTCAP_USED) x = mask(x, count, key, row);
    const float16 v_shift = V_IS_HALF ? 0 : OF_KEYS(opened->v_shift);
    x = SOFTCAP_USED ? mask(softcap16(x * row.factor, rules.softcap * LOG2_E) - v_shift, count, key, row) : fma(x, row.factor, -v_shift);
    if (OFFSETS_USED)
        REPEAT(i, count, if (key + i >= row.seen.first && key + i < row.seen.end) x[i] += LOG2_E * score_offset(rules, segment, row.query, row.head, key + i));
    return x;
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

// The compiler keeps loads in the order in which they are written, so AT_ONCE A operands are asked for before their use.
#define AT_ONCE (XMX && ROOMY ? 4 : 1)
#define EACH_AT_ONCE(count, statement) FOUR_STEPS(i, AT_ONCE * batch, MIN(count, AT_ONCE * (batch + 1)), statement)
INLINE float16 multiply_keys(local const Opened *opened, int first, const int8 *q, int zero, int slice) {
    float8 sums[2] = {0, 0};
    local const ushort *own = K_AT(slice * OWN_K, first);
    // For Alchemist the compiler adds an idle product to each series that shares its B, so the two eights take turns only elsewhere.
#define PIECE_OF_I (LANES == 8 ? i % OWN_K : i / 2)
#define EIGHT_OF_I (LANES == 8 ? i / OWN_K % 2 : i % 2)
#define EACH_OF_K(statement) EACH_AT_ONCE(2 * OWN_K, if (PIECES_K % SLICES == 0 || slice * OWN_K + PIECE_OF_I < PIECES_K) statement)
    OVER_ARRAY(batch, (2 * OWN_K + AT_ONCE - 1) / AT_ONCE, xmx_a_t k[4]; EACH_OF_K(k[i % 4] = load_local_a(own + 16 * KEYS * PIECE_OF_I + 128 * EIGHT_OF_I))
           EACH_OF_K(sums[EIGHT_OF_I] = matrix_mad(k[i % 4], q[PIECE_OF_I] | zero, sums[EIGHT_OF_I])));
    return (float16)(sums[0], sums[1]);
}

// The slices' products of SHARED_KEYS keys from `first` on, added up.
#define SHARED_KEYS (SLICES < 4 ? 8 : 4)
INLINE float16 add_slices(local const uint *first, int zero) {
    float8 sums = read_floats(first, SHARED_KEYS);
    if (SLICES <= 4) REPEAT(i, SLICES - 1, sums += read_floats(first + (i + 1) * 16 * LANES, SHARED_KEYS))
    else NO_UNROLL for (int i = 1 + zero; i < SLICES; i++) sums += read_floats(first + i * 16 * LANES, SHARED_KEYS);
    return (float16)(sums, sums);
}

// A slice past the head's end is multiplied too: a branch would make the compiler hold two copies of the sums.
INLINE void add_values(local const Opened *opened, int first, int8 weights, int slice, float8 *sums) {
    local const ushort *own = V_AT(first / 16, 16 * slice * OWN_V);
#define EACH_OF_V(statement) EACH_AT_ONCE(2 * OWN_V, statement)
    OVER_ARRAY(batch, (2 * OWN_V + AT_ONCE - 1) / AT_ONCE, xmx_a_t v[4];
           EACH_OF_V(v[i % 4] = load_local_a(own + 128 * (PIECES_V % SLICES ? min(i, 2 * (PIECES_V - slice * OWN_V) - 1) : i)))
           EACH_OF_V(sums[i] = matrix_mad(v[i % 4], weights, sums[i])));
}

WORK_GROUP_SIZE(ITEMS)
kernel void attention_tiled_gpu(POOL_PARAMETERS, CALL_PARAMETERS, RESULT_PARAMETERS, ROUND_PARAMETERS, int n_blocks) {
    local Opened opened;
#if SLICES > 1
    local uint partial[16 * ITEMS] ALIGNED, whole[16 * BLOCK_ROWS] ALIGNED;  // [sub-group, or its slices together][key][lane]
#define PARTIAL(sub_group, key) (partial + LANES * (16 * (sub_group) + (key)))
#define WHOLE(key) (whole + LANES * (16 * (SUB_GROUP / SLICES) + (key)))
#endif
    const int task = get_group_id(0), split = task % ALL_SPLITS, kv_head = task / ALL_SPLITS % n_kv_heads, group = n_heads / n_kv_heads;
    const Block block = find_block(segments, n_segments, n_blocks - 1 - task / ALL_SPLITS / n_kv_heads, BLOCK_ROWS, group);
    if (!block.n_rows) return;
    const Segment segment = OWN_SEGMENT(block.segment);
    const Rules rules = THE_RULES;
    const Span keys = OWN_SHARE(keys_of_block(rules, segment, block, group), 16);

    // Spare lanes repeat the last row. Spare sub-groups only help to open keys.
    const int slice = SUB_GROUP % SLICES, first_own = SUB_GROUP / SLICES * LANES;
#define ROW_NUMBER(lane) (block.first_row + min(first_own + (lane), block.n_rows - 1))
    const int query = ROW_NUMBER(LANE) / group, head = kv_head * group + ROW_NUMBER(LANE) % group;
    const bool working = first_own < block.n_rows;
    Span seen = visible_keys(rules, segment, query);
    seen = (Span){max(seen.first, keys.first), min(seen.end, keys.end)};
    const Span seen_by_all = {sub_group_reduce_max(seen.first), -sub_group_reduce_max(-seen.end)};
    int8 q[OWN_K];
    const float q_factor = load_query(queries + ((size_t)(segment.first_row + query) * n_heads + head) * PADDED_K, score_scale * LOG2_E, slice, OPAQUE_ZERO(page_shift), q);
    const Row row = {query, head, q_factor, seen, seen_by_all};

    float8 sums[2 * OWN_V];
    EACH_OUTPUT(sums[i] = 0);
    float top = NO_SCORE, total = 0;
#define STRIP_FROM(start, first_j) find_key_tile(THE_POOL, pages + segment.pages_offset, kv_head, (start) + (first_j & ~15), (first_j & 15) + LANE, keys.first, keys.end)
    int start = keys.first & ~15;
    KeyTile strip;  // where it can be prefetched, it is found a pass ahead
    if (BLOCK_2D && keys.first < keys.end) strip = STRIP_FROM(start, get_sub_group_id() * LANES % KEYS);

    NO_UNROLL for (; start < keys.end && keys.first < keys.end; start += KEYS) {
        const uint zero = OPAQUE_ZERO(start), first_item = (get_sub_group_id() + (ROOMY ? 0 : zero)) * LANES;
        const int share = first_item / KEYS, first_j = first_item % KEYS, j = first_j + LANE + zero, step = first_j / 16;
        const bool opens = ITEMS % KEYS == 0 || share < SHARES;
        if (!BLOCK_2D) strip = STRIP_FROM(start, first_j);
        if (opens) bound_runs(strip, j, share, &opened);
        BARRIER;
        if (opens) open_runs(strip, j, step, share, &opened);
        if (BLOCK_2D) strip = STRIP_FROM(start + KEYS, first_j);
        prefetch_rows(strip.rows.k, K_ROW_BYTES, share, SHARES), prefetch_rows(strip.rows.v, V_ROW_BYTES, share, SHARES);
        BARRIER;

        if (SLICES == 1 && !working) continue;
        NO_UNROLL for (int first = 0; first < min(KEYS, keys.end - start); first += 16) {
#define PRODUCTS multiply_keys(&opened, first, q, XMX ? 0 : OPAQUE_ZERO(first + start), slice)
#if SLICES > 1
            if (working) {
                const float16 products = PRODUCTS;
                write_floats(PARTIAL(SUB_GROUP, 0), products.lo, 8), write_floats(PARTIAL(SUB_GROUP, 8), products.hi, 8);
            }
            BARRIER;
            const int own = SHARED_KEYS * slice;
            if (working && (SHARED_KEYS * SLICES == 16 || own < 16)) {
                const float16 products = add_slices(PARTIAL(SUB_GROUP - slice, own), zero);
                write_floats(WHOLE(own), apply_rules(products, SHARED_KEYS, start, first + own, &opened, rules, segment, row).lo, SHARED_KEYS);
            }
            BARRIER;
            if (!working) continue;
            const float16 scores = (float16)(read_floats(WHOLE(0), 8), read_floats(WHOLE(8), 8));
#else
            const float16 scores = apply_rules(PRODUCTS, 16, start, first, &opened, rules, segment, row);
#endif
            // Far into a row its maximum seldom grows.
            float peak = scores[0];
            REPEAT(i, 15, peak = fmax(peak, scores[(i + 1) % 16]));
            peak = weight_base(peak);
            if (peak > top) {
                const float fade = native_exp2(top - peak);
                top = peak, total *= fade;
                EACH_OUTPUT(sums[i] *= fade);
            }
            // For a plain subtraction the compiler would first copy the scores side by side.
            const float16 weights = native_exp2(fma(scores, as_float(as_uint(1.0f) + zero), -top));
            const float16 gains = V_IS_HALF ? 1 : vload16(0, opened.v_gain + first);
            REPEAT(i, 16, total = fma(weights[i], gains[i], total));
            add_values(&opened, first, to_halves(weights), slice, sums);
        }
    }

    // Finding the row again saves the loop some registers.
    const int lane = LANE + OPAQUE_ZERO(start), token = segment.first_row + ROW_NUMBER(lane) / group, out_head = kv_head * group + ROW_NUMBER(lane) % group;
    const Joined joined = join_rounds(top, total, EARLIER_LSE(token, out_head));
    if (round) barrier(CLK_GLOBAL_MEM_FENCE);  // all slices and spare lanes have read it
    if (first_own + lane >= block.n_rows) return;
    global float *result = RESULT_ROW(split, token, out_head);
#define CHANNEL (16 * slice * OWN_V + 8 * i)
    EACH_OUTPUT(store_channels(sums[i] * joined.gain + (round ? load_channels(result, CHANNEL) * joined.kept : 0), result, CHANNEL));
    if (slice == 0) RESULT_LSE(split, token, out_head) = joined.lse;
}
