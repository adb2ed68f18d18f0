// Flash attention for CPUs, used in prefill. The kernel is `attention_tiled`, at the end.
//
// A row is one query and one head. A task is a block of rows that share a KV head, over one split of their keys. It
// dequantizes BLOCK_N keys from the paged cache at a time, and then, for each tile of its rows:
//   1. multiplies Q by K                          compute_scores
//   2. applies softcap, biases and the mask       apply_rules
//   3. takes a step of online softmax, in base 2  softmax_step
//   4. adds the weights times V to `acc`          accumulate_values
// Each lane of a vector (`vfloat`, `vint`) is a row, and K and V are broadcast, so softmax never sums across lanes. The
// products are in tiled_simd.cl and tiled_amx.cl.
//
// The products work on 32-bit words. With a floating-point K or V, a word is one float. A quantized one is multiplied
// as 16-bit integers, two to a word, which doubles the rate of f32:
// - Each row of Q and K is scaled to a Euclidean length of 32767, so no dot product can pass 2^31.
// - Each row of V is scaled to a largest magnitude of V_MAX. The logarithm of that scale joins the key's score, so that
//   one large row costs the others no precision.
// - Weights are scaled to P_MAX, and BLOCK_N * P_MAX * V_MAX is below 2^31.
// That rounds about as finely as FP16, and far more finely than the cache did.
//
// Constants from Python:
//   LANES                the number of floats in a vector
//   ROW_VECTORS          the number of vectors of rows in a tile
//   COLUMNS              the number of keys, or of channels of V, whose sums for one tile fit the registers
//   MAX_TILES            the most tiles in a block of rows
//   USE_AMX, WINOGRAD    which products to use. Winograd's trick computes a * x + b * y as (a + y) * (b + x) plus two
//                        "corrections", -a * b and -x * y, which are summed beforehand for each row and each column.
//   HEAD_V               the head size of V
//   PADDED_K, PADDED_V   the head sizes, rounded up to 16
//   k_..., v_...         the cache's formats. CODE_BITS is 0 for a floating-point one.

#define BLOCK_N 64
#define TILE_ROWS (ROW_VECTORS * LANES)
#define INT16_K (k_CODE_BITS > 0)
#define INT16_V (v_CODE_BITS > 0)
// The words in a row of Q or K, and in a row of softmax weights (P).
#define K_WORDS (INT16_K ? PADDED_K / 2 : PADDED_K)
#define P_WORDS (INT16_V ? BLOCK_N / 2 : BLOCK_N)
// One cache line of padding keeps a column of V from falling into a single set of the L1 cache.
#define V_PITCH (PADDED_V + 16)
#define V_MAX 2047
#define P_MAX 16383
#define PREFETCH_DISTANCE 8  // in keys

// TILE_ROWS rows and their softmax state. Every vector has one row in each lane.
typedef struct {
    vint q[K_WORDS][ROW_VECTORS];
    vint q_correction[ROW_VECTORS];
    vfloat acc[PADDED_V][ROW_VECTORS];
    vfloat q_scale[ROW_VECTORS];
    vfloat row_max[ROW_VECTORS];
    vfloat row_sum[ROW_VECTORS];
    vfloat alibi_slope[ROW_VECTORS];
    vint first_key[ROW_VECTORS];
    vint end_key[ROW_VECTORS];
    vint position[ROW_VECTORS];
    global const float *bias[TILE_ROWS];
    KeyRange visible_to_any;
    KeyRange visible_to_all;
} RowTile;

// BLOCK_N keys, dequantized to words. In 16 bits, a word of `v` holds the same channel of two neighbouring keys.
typedef struct {
    int k[BLOCK_N][K_WORDS] ALIGNED;
    int v[P_WORDS][V_PITCH] ALIGNED;
    int k_correction[BLOCK_N];
    int v_correction[PADDED_V] ALIGNED;
#if USE_AMX
    int v_transposed[PADDED_V][P_WORDS] ALIGNED;
#endif
    float k_scale[BLOCK_N];
    float v_log_scale[BLOCK_N];
    float v_inverse_scale[BLOCK_N];
    // This is zero until a key is loaded that has overflowed its cache type, and NaN from then on. It is added to the
    // results, because the exponentials would hide that key's scores.
    float16 nan_unless_finite;
} KVBlock;

// Rounds values * factor to integers, which end up in the low 16 bits of each lane.
INLINE int16 round_scaled(float16 values, float factor) {
    return as_int16(fma(values, (float16)factor, (float16)ROUNDING_MAGIC));
}

// Turns a row of Q or K into words, and returns the scale by which they must be multiplied.
INLINE float pack_row(const float16 *row, int *words, int *correction) {
#if INT16_K
    float16 squares = 0;
    float16 absmax = 0;
    UNROLL
    for (int i = 0; i < PADDED_K / 16; i++) {
        squares = fma(row[i], row[i], squares);
        absmax = MAX(absmax, fabs(row[i]));
    }
    float length = sqrt(sum16(squares)) + 1e-18f;
    // For Winograd's trick a short must hold the sum of two values. Unlike fmax, this keeps a length that is NaN.
    if (WINOGRAD && length < 2.001f * max16(absmax)) {
        length = 2.001f * max16(absmax);
    }
    const float inverse_scale = 32767 / length;
    UNROLL
    for (int i = 0; i < PADDED_K / 16; i += 2) {
        // The order of the channels does not matter, since Q and K share it.
        const int16 low = round_scaled(row[i], inverse_scale);
        const int16 high = round_scaled(row[i + 1], inverse_scale);
        vstore16((low & 0xffff) | high << 16, i / 2, words);
    }
#if USE_AMX
    UNROLL
    for (int i = 0; i < K_WORDS / 16; i += 2) {
        split_bytes((vint *)words + i, (vint *)words + i + 1);
    }
#elif WINOGRAD
    // Multiply each word by its neighbour. The last pair of every eight words does not take the trick.
    int16 products = 0;
    UNROLL
    for (int i = 0; i < K_WORDS / 16; i++) {
        products = dot_shorts(products, vload16(i, words), vload16(i, words).s1032547698badcfe);
    }
    const int8 pairs = products.even;
    *correction = -(pairs.s0 + pairs.s1 + pairs.s2 + pairs.s4 + pairs.s5 + pairs.s6);
#endif
    return length * (1.0f / 32767);
#else
    UNROLL
    for (int i = 0; i < PADDED_K / 16; i++) {
        vstore16(as_int16(row[i]), i, words);
    }
    return 1;
#endif
}

// Dequantizes one key's K and V into slot `j` of the block.
INLINE void load_key(KeyRows rows, int j, KVBlock *kv) {
    float16 row[MAX(PADDED_K, PADDED_V) / 16];
    UNROLL
    for (int i = 0; i < PADDED_K / 16; i++) {
        row[i] = read_k(rows, i);
    }
    kv->k_scale[j] = pack_row(row, kv->k[j], kv->k_correction + j);
#if INT16_K
    kv->nan_unless_finite.s0 += 0 * kv->k_scale[j];
#else
    float16 zeros = 0;
    UNROLL
    for (int i = 0; i < PADDED_K / 16; i++) {
        zeros += 0 * row[i];
    }
    kv->nan_unless_finite += zeros;
#endif

#if INT16_V
    float16 absmax = 1e-12f;
    UNROLL
    for (int i = 0; i < PADDED_V / 16; i++) {
        row[i] = read_v(rows, i);
        absmax = MAX(absmax, fabs(row[i]));
    }
    const float inverse_scale = V_MAX / max16(absmax);
    kv->v_inverse_scale[j] = inverse_scale;
    UNROLL
    for (int i = 0; i < PADDED_V / 16; i++) {
        // An even key fills the low halves of the words, and the odd key after it fills the high halves.
        const int16 rounded = round_scaled(row[i], inverse_scale);
        int *pair = kv->v[j / 2];
        vstore16(j % 2 ? vload16(i, pair) | rounded << 16 : rounded & 0xffff, i, pair);
    }
#else
    UNROLL
    for (int i = 0; i < PADDED_V / 16; i++) {
        vstore16(as_int16(read_v(rows, i)), i, kv->v[j]);
    }
#endif
}

// Dequantizes the BLOCK_N keys from `start` on. A cache slot outside `keys` may hold anything, so the nearest real key
// stands in for it. It is masked either way.
NOINLINE void load_kv_block(Pool pool, global const int *pages, int kv_head, int start, KeyRange keys, KVBlock *kv) {
    NO_UNROLL
    for (int j = 0; j < BLOCK_N; j++) {
        const int key = clamp(start + j, keys.first, keys.end - 1);
        const KeyRows ahead = rows_at(pool, pages, kv_head, min(key + PREFETCH_DISTANCE, keys.end - 1));
        UNROLL
        for (int line = 0; line < K_ROW_BYTES; line += 64) {
            PREFETCH_L2(ahead.k + line);
        }
        UNROLL
        for (int line = 0; line < V_ROW_BYTES; line += 64) {
            PREFETCH_L2(ahead.v + line);
        }
        load_key(rows_at(pool, pages, kv_head, key), j, kv);
    }
#if INT16_V
    NO_UNROLL
    for (int j = 0; j < BLOCK_N; j += LANES) {
        store_lanes(-log2(load_lanes(kv->v_inverse_scale + j)), kv->v_log_scale + j);
    }
#endif
#if USE_AMX
    NO_UNROLL
    for (int first = 0; first < PADDED_V; first += 16) {
        UNROLL
        for (int j = 0; j < 16; j++) {
            split_bytes((vint *)(kv->v[j] + first), (vint *)(kv->v[j + 16] + first));
        }
        NO_UNROLL
        for (int channel = first; channel < first + 16; channel++) {
            UNROLL
            for (int j = 0; j < P_WORDS; j++) {
                kv->v_transposed[channel][j] = kv->v[j][channel];
            }
        }
    }
#elif WINOGRAD && INT16_V
    NO_UNROLL
    for (int channel = 0; channel < PADDED_V; channel += LANES) {
        const vint corrections = winograd_correction(P_WORDS, (const vint *)(kv->v[0] + channel), V_PITCH / LANES);
        store_lanes(corrections, kv->v_correction + channel);
    }
#endif
}

// Step 1. `scores` is [key][vector of rows].
NOINLINE void compute_scores(const RowTile *tile, const KVBlock *kv, vfloat scores[][ROW_VECTORS]) {
    NO_UNROLL
    for (int j = 0; j < BLOCK_N; j += COLUMNS) {
        vfloat qk[COLUMNS][ROW_VECTORS];
#if USE_AMX
        multiply_on_amx(K_WORDS, tile->q, kv->k[j], qk);
#else
        const Columns k = {kv->k[j], K_WORDS, 1, kv->k_correction + j};
        if (INT16_K) {
            multiply_shorts(K_WORDS, tile->q, tile->q_correction, k, qk);
        } else {
            multiply_floats(K_WORDS, tile->q, k, qk);
        }
#endif
        UNROLL
        for (int c = 0; c < COLUMNS; c++) {
            UNROLL
            for (int r = 0; r < ROW_VECTORS; r++) {
                const vfloat product = INT16_K ? qk[c][r] * kv->k_scale[j + c] : qk[c][r];
                scores[j + c][r] = product * tile->q_scale[r];
            }
        }
    }
}

// Step 2. `start` is the block's first key, and `keys` are those of the whole task.
NOINLINE void apply_rules(const ScoreRules *rules, const RowTile *tile, int start, KeyRange keys,
                          vfloat scores[][ROW_VECTORS]) {
    const float cap = rules->softcap * LOG2_E;
    if (cap != 0) {
        NO_UNROLL
        for (int j = 0; j < BLOCK_N; j++) {
            UNROLL
            for (int r = 0; r < ROW_VECTORS; r++) {
                scores[j][r] = CONCAT(softcap, LANES)(scores[j][r], cap);
            }
        }
    }
    if (rules->has_alibi) {
        NO_UNROLL
        for (int j = 0; j < BLOCK_N; j++) {
            UNROLL
            for (int r = 0; r < ROW_VECTORS; r++) {
                scores[j][r] = fma(tile->alibi_slope[r], TO_FLOATS(start + j - tile->position[r]), scores[j][r]);
            }
        }
    }
    if (rules->has_bias) {
        NO_UNROLL
        for (int row = 0; row < TILE_ROWS; row++) {
            NO_UNROLL
            for (int key = max(start, keys.first); key < min(start + BLOCK_N, keys.end); key++) {
                ((float *)scores[key - start])[row] += LOG2_E * tile->bias[row][key];
            }
        }
    }
    if (start < tile->visible_to_all.first || start + BLOCK_N > tile->visible_to_all.end) {
        NO_UNROLL
        for (int j = 0; j < BLOCK_N; j++) {
            UNROLL
            for (int r = 0; r < ROW_VECTORS; r++) {
                const vint is_visible = start + j >= tile->first_key[r] && start + j < tile->end_key[r];
                scores[j][r] = is_visible ? scores[j][r] : -INFINITY;
            }
        }
    }
}

// Returns P_MAX * 2^x for x <= 0, to 4e-6, which is enough for a weight that is then rounded to 14 bits. A polynomial
// gives the power of x's fraction, and its integer part is added to the float's exponent.
INLINE vfloat scaled_exp2(vfloat x) {
    x = MAX(x, (vfloat)(-100.0f));
    const vfloat rounded = x + ROUNDING_MAGIC;
    const vfloat fraction = x - (rounded - ROUNDING_MAGIC);
    vfloat power = fma((vfloat)(P_MAX * 9.5828497e-3f), fraction, (vfloat)(P_MAX * 5.5906423e-2f));
    power = fma(power, fraction, (vfloat)(P_MAX * 0.24024099f));
    power = fma(power, fraction, (vfloat)(P_MAX * 0.69312419f));
    power = fma(power, fraction, (vfloat)P_MAX);
    return AS(vfloat, AS(vint, power) + (AS(vint, rounded) << 23));
}

// Step 3. The weights are relative to this block's own maximum, so that they fill their 16 bits. The new `acc` is then
// acc * rescale + (weights times V) * block_scale.
NOINLINE void softmax_step(RowTile *tile, const KVBlock *kv, vfloat scores[][ROW_VECTORS], vint weights[][ROW_VECTORS],
                           vfloat *rescale, vfloat *block_scale) {
    vfloat block_max[ROW_VECTORS];
    vfloat block_sum[ROW_VECTORS];
    UNROLL
    for (int r = 0; r < ROW_VECTORS; r++) {
        block_max[r] = NO_SCORE;
        block_sum[r] = 0;
    }
#pragma unroll 2
    for (int j = 0; j < BLOCK_N; j++) {
        UNROLL
        for (int r = 0; r < ROW_VECTORS; r++) {
            if (INT16_V) {
                scores[j][r] += kv->v_log_scale[j];
            }
            block_max[r] = MAX(scores[j][r], block_max[r]);
        }
    }
    NO_UNROLL
    for (int j = 0; j < P_WORDS; j++) {
        UNROLL
        for (int r = 0; r < ROW_VECTORS; r++) {
#if INT16_V
            // The weights include V's scales, and the sum must not.
            const vfloat even = scaled_exp2(scores[2 * j][r] - block_max[r]);
            const vfloat odd = scaled_exp2(scores[2 * j + 1][r] - block_max[r]);
            block_sum[r] = fma(even, (vfloat)kv->v_inverse_scale[2 * j], block_sum[r]);
            block_sum[r] = fma(odd, (vfloat)kv->v_inverse_scale[2 * j + 1], block_sum[r]);
            weights[j][r] = (AS(vint, even + ROUNDING_MAGIC) & 0xffff) | AS(vint, odd + ROUNDING_MAGIC) << 16;
#else
            const vfloat weight = exp2_lanes(scores[j][r] - block_max[r]);
            block_sum[r] += weight;
            weights[j][r] = AS(vint, weight);
#endif
        }
    }
#if USE_AMX
    NO_UNROLL
    for (int j = 0; j < 16; j++) {
        UNROLL
        for (int r = 0; r < ROW_VECTORS; r++) {
            split_bytes(&weights[j][r], &weights[j + 16][r]);
        }
    }
#endif
    UNROLL
    for (int r = 0; r < ROW_VECTORS; r++) {
        const vfloat new_max = MAX(tile->row_max[r], block_max[r]);
        rescale[r] = exp2_lanes(tile->row_max[r] - new_max);
        block_scale[r] = exp2_lanes(block_max[r] - new_max);
        if (INT16_V) {
            block_scale[r] *= 1.0f / P_MAX;
        }
        block_scale[r] = block_max[r] > NO_SCORE ? block_scale[r] : 0;
        tile->row_max[r] = new_max;
        tile->row_sum[r] = fma(tile->row_sum[r], rescale[r], block_sum[r] * block_scale[r]);
    }
}

// Step 4.
NOINLINE void accumulate_values(RowTile *tile, const KVBlock *kv, const vint weights[][ROW_VECTORS],
                                const vfloat *rescale, const vfloat *block_scale) {
#if !USE_AMX
    vint corrections[ROW_VECTORS];
    UNROLL
    for (int r = 0; r < ROW_VECTORS; r++) {
        corrections[r] = winograd_correction(P_WORDS, weights[0] + r, ROW_VECTORS);
    }
#endif
    NO_UNROLL
    for (int channel = 0; channel < PADDED_V; channel += COLUMNS) {
        vfloat pv[COLUMNS][ROW_VECTORS];
#if USE_AMX
        multiply_on_amx(P_WORDS, weights, kv->v_transposed[channel], pv);
#else
        const Columns v = {kv->v[0] + channel, 1, V_PITCH, kv->v_correction + channel};
        if (INT16_V) {
            multiply_shorts(P_WORDS, weights, corrections, v, pv);
        } else {
            multiply_floats(P_WORDS, weights, v, pv);
        }
#endif
        UNROLL
        for (int c = 0; c < COLUMNS; c++) {
            UNROLL
            for (int r = 0; r < ROW_VECTORS; r++) {
                tile->acc[channel + c][r] = fma(pv[c][r], block_scale[r], tile->acc[channel + c][r] * rescale[r]);
            }
        }
    }
}

// Puts one row of Q into a lane of the tile. Lanes are counted through all of the tile's vectors.
INLINE void load_query(RowTile *tile, int lane, global const float *q, float score_scale) {
    float16 row[PADDED_K / 16];
    int words[K_WORDS] ALIGNED;
    NO_UNROLL
    for (int i = 0; i < PADDED_K / 16; i++) {
        row[i] = vload16(i, q);
    }
    const float scale = pack_row(row, words, (int *)tile->q_correction + lane);
    ((float *)tile->q_scale)[lane] = scale * score_scale * LOG2_E;
#pragma unroll 8
    for (int n = 0; n < K_WORDS; n++) {
        ((int *)tile->q[n])[lane] = words[n];
    }
}

// Notes what `apply_rules` needs to know of a row. The lanes must be set in order.
INLINE void set_row_rules(RowTile *tile, int lane, ScoreRules rules, Segment segment, KeyRange keys, int query,
                          int head) {
    const KeyRange visible = intersect(visible_keys(rules, segment, query), keys);
    ((int *)tile->first_key)[lane] = visible.first;
    ((int *)tile->end_key)[lane] = visible.end;
    ((int *)tile->position)[lane] = position_of(segment, query);
    ((float *)tile->alibi_slope)[lane] = rules.has_alibi ? rules.slopes[head] * LOG2_E : 0;
    tile->bias[lane] = bias_row(rules, segment, query, head);
    // Neither end of the range ever falls from one row to the next.
    if (lane == 0) {
        tile->visible_to_any.first = visible.first;
        tile->visible_to_all.end = visible.end;
    }
    tile->visible_to_all.first = visible.first;
    tile->visible_to_any.end = visible.end;
}

INLINE void reset_softmax(RowTile *tile) {
    UNROLL
    for (int r = 0; r < ROW_VECTORS; r++) {
        tile->row_max[r] = NO_SCORE;
        tile->row_sum[r] = 0;
    }
    NO_UNROLL
    for (int channel = 0; channel < PADDED_V; channel++) {
        UNROLL
        for (int r = 0; r < ROW_VECTORS; r++) {
            tile->acc[channel][r] = 0;
        }
    }
}

// Divides `acc` by `row_sum`, and gives each row's log-sum-exp. A row that saw no key gets 0 and minus infinity.
INLINE void normalize_tile(RowTile *tile, float nan_unless_finite, vfloat *row_lse) {
    vfloat factor[ROW_VECTORS];
    UNROLL
    for (int r = 0; r < ROW_VECTORS; r++) {
        const vint saw_keys = tile->row_max[r] > NO_SCORE;
        factor[r] = (saw_keys ? 1 / tile->row_sum[r] : 0) + nan_unless_finite;
        row_lse[r] = saw_keys ? (tile->row_max[r] + log2(tile->row_sum[r])) * LN_2 : -INFINITY;
        row_lse[r] += nan_unless_finite;
    }
    NO_UNROLL
    for (int channel = 0; channel < PADDED_V; channel++) {
        UNROLL
        for (int r = 0; r < ROW_VECTORS; r++) {
            tile->acc[channel][r] *= factor[r];
        }
    }
}

TASK void attention_tiled(int task, POOL_PARAMETERS, CALL_PARAMETERS, RESULT_PARAMETERS, int block_rows, int n_blocks) {
    const ScoreRules rules = {causal, window, has_bias, has_alibi, softcap, biases, slopes};
    const Results results = {out, out_stride, lse, n_tokens, n_heads};
    const Work work = find_work(task, n_splits, has_first_split, n_kv_heads);
    const int gqa_ratio = n_heads / n_kv_heads;
    // The last blocks see the most keys, so they go first.
    const RowBlock block = find_row_block(segments, n_segments, n_blocks - 1 - work.unit, block_rows, gqa_ratio);
    if (!block.n_rows) {
        return;
    }
    const Segment segment = segment_of_split(segments, n_segments, block.sequence, work.split, n_splits);
    const int n_tiles = (block.n_rows + TILE_ROWS - 1) / TILE_ROWS;
    const KeyRange keys = keys_of_split(keys_of_block(rules, segment, block, gqa_ratio), work.split, n_splits, BLOCK_N);

    RowTile tiles[MAX_TILES];
    NO_UNROLL
    for (int i = 0; i < n_tiles * TILE_ROWS; i++) {
        const int row = block.first_row + min(i, block.n_rows - 1);  // Spare lanes repeat the last row.
        const int query = row / gqa_ratio;
        const int head = work.kv_head * gqa_ratio + row % gqa_ratio;
        const int lane = i % TILE_ROWS;
        RowTile *tile = tiles + i / TILE_ROWS;
        load_query(tile, lane, query_row(queries, n_heads, segment.first_row + query, head), score_scale);
        set_row_rules(tile, lane, rules, segment, keys, query, head);
    }
    NO_UNROLL
    for (int t = 0; t < n_tiles; t++) {
        reset_softmax(tiles + t);
    }

    KVBlock kv;
    kv.nan_unless_finite = 0;
    vfloat scores[BLOCK_N][ROW_VECTORS];
    vfloat rescale[ROW_VECTORS];
    vfloat block_scale[ROW_VECTORS];
    vint weights[P_WORDS][ROW_VECTORS];
#if USE_AMX
    configure_tiles();
#endif
    NO_UNROLL
    for (int start = keys.first / BLOCK_N * BLOCK_N; start < keys.end && keys.first < keys.end; start += BLOCK_N) {
        load_kv_block(THE_POOL, pages + segment.pages_offset, work.kv_head, start, keys, &kv);
        NO_UNROLL
        for (RowTile *tile = tiles; tile < tiles + n_tiles; tile++) {
            if (start >= tile->visible_to_any.end || start + BLOCK_N <= tile->visible_to_any.first) {
                continue;
            }
            compute_scores(tile, &kv, scores);
            apply_rules(&rules, tile, start, keys, scores);
            softmax_step(tile, &kv, scores, weights, rescale, block_scale);
            accumulate_values(tile, &kv, weights, rescale, block_scale);
        }
    }
#if USE_AMX
    release_tiles();
#endif

    const float nan_unless_finite = sum16(kv.nan_unless_finite);
    NO_UNROLL
    for (int t = 0; t < n_tiles; t++) {
        RowTile *tile = tiles + t;
        vfloat row_lse[ROW_VECTORS];
        normalize_tile(tile, nan_unless_finite, row_lse);
        NO_UNROLL
        for (int lane = 0; lane < min(TILE_ROWS, block.n_rows - t * TILE_ROWS); lane++) {
            const int row = block.first_row + t * TILE_ROWS + lane;
            const int token = segment.first_row + row / gqa_ratio;
            const int head = work.kv_head * gqa_ratio + row % gqa_ratio;
            global float *result = result_row(results, work.split, token, head);
#pragma unroll 8
            for (int channel = 0; channel < HEAD_V; channel++) {
                result[channel] = ((const float *)tile->acc[channel])[lane];
            }
            *result_lse(results, work.split, token, head) = ((const float *)row_lse)[lane];
        }
    }
}
