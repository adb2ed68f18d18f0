// Flash attention for CPUs. A task is a block of rows that share one KV head (a row is a query and a head), over one
// split of their keys. It opens KEYS keys from the cache at a time and runs all of its tiles of rows over them.
// Rows lie across the lanes and K and V are broadcast, so softmax has no horizontal step. A register tile is VECS
// vectors of rows by COLUMNS keys, or output channels. Scores are in base 2.
//
// A quantized K or V is multiplied as 16-bit integers, two products to a lane, which doubles the rate of f32:
// - Each row of Q and K is scaled to a length of 32767, so no dot product can pass 2^31.
// - Each row of V is scaled to a peak of V_PEAK, and the logarithm of that scale joins the key's score, so that one
//   large row costs the others no precision. Weights are scaled to P_PEAK; KEYS * P_PEAK * V_PEAK is below 2^31.
// Either rounds about as finely as FP16, and far more finely than the cache did. ON_TILES, tiled_amx.cl multiplies them.
#define KEYS 64
#define TILE_ROWS (VECS * LANES)
#define SHORT_K (k_CODE_BITS > 0)
#define SHORT_V (v_CODE_BITS > 0)
#define K_WORDS (SHORT_K ? PADDED_K / 2 : PADDED_K)
#define P_WORDS (SHORT_V ? KEYS / 2 : KEYS)
// One line of padding keeps a column of V from falling into a single set of the L1 cache.
#define V_PITCH (PADDED_V + 16)
#define V_PEAK 2047
#define P_PEAK 16383
// Where WINOGRAD, six words of every eight take Winograd's trick (see vectors.cl), and a sum begins at its two `starts`.
#define PAIRED_WORDS 6
#define EACH_VECTOR UNROLL for (int r = 0; r < VECS; r++)
#define EACH_SUM UNROLL for (int c = 0; c < COLUMNS; c++) EACH_VECTOR

typedef struct {
    vint q[K_WORDS][VECS], q_start[VECS];
    vfloat out[PADDED_V][VECS];
    vfloat q_scale[VECS], top[VECS], total[VECS], slope[VECS];
    vint first_key[VECS], end_key[VECS], position[VECS];
    global const float *bias[TILE_ROWS];
    Span any, all;  // the keys that some of its rows see, and that all of them see
} Tile;

typedef struct {
    int k[KEYS][K_WORDS] ALIGNED, v[P_WORDS][V_PITCH] ALIGNED, k_start[KEYS], v_start[PADDED_V] ALIGNED;
#if ON_TILES
    int v_by_channel[PADDED_V][P_WORDS] ALIGNED;
#endif
    float k_scale[KEYS], v_log_scale[KEYS], v_inverse_scale[KEYS];
    // Zeros, until a key is opened that has overflowed its cache type. The exponentials would hide that key's scores.
    float16 nan_unless_finite;
} Opened;

INLINE vint add_shorts(vint a, vint b) { return AS(vint, AS(vshort, a) + AS(vshort, b)); }

// The start of each lane, for words that lie `step` vectors apart.
INLINE vint start_of(const int count, const vint *words, const int step) {
    vint own = 0;
    UNROLL for (int n = 0; n < count; n += 2) if (n % 8 < PAIRED_WORDS) own = dot_shorts(own, words[n * step], words[(n + 1) * step]);
    return -own;
}

// Turns a row of Q or K into words, and returns the scale that they are in.
INLINE float to_words(const float16 *row, int *words, int *start) {
#if SHORT_K
    float16 squares = 0, peaks = 0;
    UNROLL for (int i = 0; i < PADDED_K / 16; i++) squares = fma(row[i], row[i], squares), peaks = MAX(peaks, fabs(row[i]));
    float length = sqrt(sum16(squares)) + 1e-18f;
    // A short must hold the sum of two values. Unlike fmax, this comparison keeps a length that is NaN.
    if (WINOGRAD && length < 2.001f * max16(peaks)) length = 2.001f * max16(peaks);
    const float inverse = 32767 / length;
    UNROLL for (int i = 0; i < PADDED_K / 16; i += 2) {
        // Any order serves, since Q and K share it.
        int16 low = as_int16(fma(row[i], (float16)inverse, (float16)ROUNDING_MAGIC));
        int16 high = as_int16(fma(row[i + 1], (float16)inverse, (float16)ROUNDING_MAGIC));
        vstore16((low & 0xffff) | high << 16, i / 2, words);
    }
#if ON_TILES
    UNROLL for (int i = 0; i < K_WORDS / 16; i += 2) split_bytes((vint *)words + i, (vint *)words + i + 1);
#elif WINOGRAD
    int16 own = 0;
    UNROLL for (int i = 0; i < K_WORDS / 16; i++) own = dot_shorts(own, vload16(i, words), vload16(i, words).s1032547698badcfe);
    const int8 even = own.even;
    *start = -(even.s0 + even.s1 + even.s2 + even.s4 + even.s5 + even.s6);
#endif
    return length * (1.0f / 32767);
#else
    UNROLL for (int i = 0; i < PADDED_K / 16; i++) vstore16(as_int16(row[i]), i, words);
    return 1;
#endif
}

INLINE void open_key(KeyRows rows, int j, Opened *opened) {
    float16 row[MAX(PADDED_K, PADDED_V) / 16];
    UNROLL for (int i = 0; i < PADDED_K / 16; i++) row[i] = read_k(rows, i);
    opened->k_scale[j] = to_words(row, opened->k[j], opened->k_start + j);
#if SHORT_K
    opened->nan_unless_finite.s0 += 0 * opened->k_scale[j];
#else
    float16 zeros = 0;
    UNROLL for (int i = 0; i < PADDED_K / 16; i++) zeros += 0 * row[i];
    opened->nan_unless_finite += zeros;
#endif
#if SHORT_V
    float16 peaks = 1e-12f;
    UNROLL for (int i = 0; i < PADDED_V / 16; i++) row[i] = read_v(rows, i), peaks = MAX(peaks, fabs(row[i]));
    float inverse = opened->v_inverse_scale[j] = V_PEAK / max16(peaks);
    UNROLL for (int i = 0; i < PADDED_V / 16; i++) {
        int16 rounded = as_int16(fma(row[i], (float16)inverse, (float16)ROUNDING_MAGIC));
        int *pair = opened->v[j / 2];
        vstore16(j % 2 ? vload16(i, pair) | rounded << 16 : rounded & 0xffff, i, pair);
    }
#else
    UNROLL for (int i = 0; i < PADDED_V / 16; i++) vstore16(as_int16(read_v(rows, i)), i, opened->v[j]);
#endif
}

// A slot outside `keys` may hold anything, so the nearest real key stands in for it. It is masked either way.
NOINLINE void open_keys(Pool pool, global const int *pages, int head, int start, Span keys, Opened *opened) {
    NO_UNROLL for (int j = 0; j < KEYS; j++) {
        int key = clamp(start + j, keys.first, keys.end - 1);
        KeyRows ahead = rows_at(pool, pages, head, min(key + 8, keys.end - 1));
        UNROLL for (int line = 0; line < K_ROW_BYTES; line += 64) PREFETCH_L2(ahead.k + line);
        UNROLL for (int line = 0; line < V_ROW_BYTES; line += 64) PREFETCH_L2(ahead.v + line);
        open_key(rows_at(pool, pages, head, key), j, opened);
    }
#if SHORT_V
    NO_UNROLL for (int j = 0; j < KEYS; j += LANES) store_lanes(-log2(load_lanes(opened->v_inverse_scale + j)), opened->v_log_scale + j);
#endif
#if ON_TILES
    NO_UNROLL for (int d = 0; d < PADDED_V; d += 16) {
        UNROLL for (int j = 0; j < 16; j++) split_bytes((vint *)(opened->v[j] + d), (vint *)(opened->v[j + 16] + d));
        NO_UNROLL for (int c = d; c < d + 16; c++) UNROLL for (int j = 0; j < P_WORDS; j++) opened->v_by_channel[c][j] = opened->v[j][c];
    }
#elif WINOGRAD && SHORT_V
    NO_UNROLL for (int d = 0; d < PADDED_V; d += LANES)
        store_lanes(start_of(P_WORDS, (const vint *)(opened->v[0] + d), V_PITCH / LANES), opened->v_start + d);
#endif
}

// sums[c][r] = the sum over n of rows[n][r] times columns[c * column_step + n * step].
INLINE void multiply(const bool shorts, const int count, const vint rows[][VECS], const int *columns, const int column_step,
                     const int step, const vint *row_starts, const int *column_starts, vfloat sums[][VECS]) {
#define COLUMN(n) (vint)columns[c * column_step + (n) * step]
    vint whole[COLUMNS][VECS];
    if (shorts && WINOGRAD) {
        EACH_SUM whole[c][r] = row_starts[r] + column_starts[c];
        NO_UNROLL for (long n = 0; n < count; n += 8) {
            UNROLL for (int i = 0; i < PAIRED_WORDS; i += 2) EACH_SUM whole[c][r] =
                dot_shorts(whole[c][r], add_shorts(rows[n + i][r], COLUMN(n + i + 1)), add_shorts(rows[n + i + 1][r], COLUMN(n + i)));
            UNROLL for (int i = PAIRED_WORDS; i < 8; i++) EACH_SUM whole[c][r] = dot_shorts(whole[c][r], rows[n + i][r], COLUMN(n + i));
        }
        EACH_SUM sums[c][r] = TO_FLOATS(whole[c][r]);
    } else if (shorts) {
        EACH_SUM whole[c][r] = 0;
        _Pragma("unroll 4") for (long n = 0; n < count; n++)
            EACH_SUM whole[c][r] = dot_shorts(whole[c][r], rows[n][r], COLUMN(n));
        EACH_SUM sums[c][r] = TO_FLOATS(whole[c][r]);
    } else {
        EACH_SUM sums[c][r] = 0;
        _Pragma("unroll 4") for (long n = 0; n < count; n++)
            EACH_SUM sums[c][r] = fma(AS(vfloat, rows[n][r]), AS(vfloat, COLUMN(n)), sums[c][r]);
    }
}

NOINLINE void score(const Tile *tile, const Opened *opened, vfloat scores[][VECS]) {
    NO_UNROLL for (int j = 0; j < KEYS; j += COLUMNS) {
        vfloat sums[COLUMNS][VECS];
#if ON_TILES
        multiply_planes(K_WORDS, tile->q, opened->k[j], sums);
#else
        multiply(SHORT_K, K_WORDS, tile->q, opened->k[j], K_WORDS, 1, tile->q_start, opened->k_start + j, sums);
#endif
        EACH_SUM scores[j + c][r] = (SHORT_K ? sums[c][r] * opened->k_scale[j + c] : sums[c][r]) * tile->q_scale[r];
    }
}

NOINLINE void apply_rules(const Rules *rules, const Tile *tile, int start, Span keys, vfloat scores[][VECS]) {
    const float cap = rules->softcap * LOG2_E;
    if (cap != 0) NO_UNROLL for (int j = 0; j < KEYS; j++) EACH_VECTOR scores[j][r] = CONCAT(softcap, LANES)(scores[j][r], cap);
    if (rules->has_alibi)
        NO_UNROLL for (int j = 0; j < KEYS; j++)
            EACH_VECTOR scores[j][r] = fma(tile->slope[r], TO_FLOATS(start + j - tile->position[r]), scores[j][r]);
    if (rules->has_bias)
        NO_UNROLL for (int row = 0; row < TILE_ROWS; row++)
            NO_UNROLL for (int key = max(start, keys.first); key < min(start + KEYS, keys.end); key++)
                ((float *)scores[key - start])[row] += LOG2_E * tile->bias[row][key];
    if (start < tile->all.first || start + KEYS > tile->all.end)
        NO_UNROLL for (int j = 0; j < KEYS; j++)
            EACH_VECTOR scores[j][r] = start + j >= tile->first_key[r] && start + j < tile->end_key[r] ? scores[j][r] : -INFINITY;
}

// P_PEAK * 2^x for x <= 0, to 4e-6: enough for a weight that is then rounded to 14 bits.
INLINE vfloat peak_exp2(vfloat x) {
    x = MAX(x, (vfloat)(-100.0f));
    vfloat whole = x + ROUNDING_MAGIC, f = x - (whole - ROUNDING_MAGIC);
    vfloat p = fma((vfloat)(P_PEAK * 9.5828497e-3f), f, (vfloat)(P_PEAK * 5.5906423e-2f));
    p = fma(fma(fma(p, f, (vfloat)(P_PEAK * 0.24024099f)), f, (vfloat)(P_PEAK * 0.69312419f)), f, (vfloat)P_PEAK);
    return AS(vfloat, AS(vint, p) + (AS(vint, whole) << 23));
}

// Turns scores into weights relative to their own maximum. The sums so far then count `fade` times, and the new `gain`.
NOINLINE void weigh(Tile *tile, const Opened *opened, vfloat scores[][VECS], vint weights[][VECS], vfloat *fade, vfloat *gain) {
    vfloat peak[VECS], total[VECS];
    EACH_VECTOR peak[r] = NO_SCORE, total[r] = 0;
    _Pragma("unroll 2") for (int j = 0; j < KEYS; j++) EACH_VECTOR {
        if (SHORT_V) scores[j][r] += opened->v_log_scale[j];
        peak[r] = MAX(scores[j][r], peak[r]);
    }
    NO_UNROLL for (int j = 0; j < P_WORDS; j++) EACH_VECTOR {
#if SHORT_V
        vfloat even = peak_exp2(scores[2 * j][r] - peak[r]), odd = peak_exp2(scores[2 * j + 1][r] - peak[r]);
        total[r] = fma(even, (vfloat)opened->v_inverse_scale[2 * j], total[r]);
        total[r] = fma(odd, (vfloat)opened->v_inverse_scale[2 * j + 1], total[r]);
        weights[j][r] = (AS(vint, even + ROUNDING_MAGIC) & 0xffff) | AS(vint, odd + ROUNDING_MAGIC) << 16;
#else
        vfloat weight = exp2_lanes(scores[j][r] - peak[r]);
        total[r] += weight, weights[j][r] = AS(vint, weight);
#endif
    }
#if ON_TILES
    NO_UNROLL for (int j = 0; j < 16; j++) EACH_VECTOR split_bytes(&weights[j][r], &weights[j + 16][r]);
#endif
    EACH_VECTOR {
        vfloat top = MAX(tile->top[r], peak[r]);
        fade[r] = exp2_lanes(tile->top[r] - top), gain[r] = exp2_lanes(peak[r] - top);
        if (SHORT_V) gain[r] *= 1.0f / P_PEAK;
        gain[r] = peak[r] > NO_SCORE ? gain[r] : 0;
        tile->top[r] = top, tile->total[r] = fma(tile->total[r], fade[r], total[r] * gain[r]);
    }
}

NOINLINE void gather_values(Tile *tile, const Opened *opened, const vint weights[][VECS], const vfloat *fade, const vfloat *gain) {
    vint starts[VECS];
    EACH_VECTOR starts[r] = start_of(P_WORDS, weights[0] + r, VECS);
    NO_UNROLL for (int d = 0; d < PADDED_V; d += COLUMNS) {
        vfloat sums[COLUMNS][VECS];
#if ON_TILES
        multiply_planes(P_WORDS, weights, opened->v_by_channel[d], sums);
#else
        multiply(SHORT_V, P_WORDS, weights, opened->v[0] + d, 1, V_PITCH, starts, opened->v_start + d, sums);
#endif
        EACH_SUM tile->out[d + c][r] = fma(sums[c][r], gain[r], tile->out[d + c][r] * fade[r]);
    }
}

TASK void attention_tiled(int task, POOL_PARAMETERS, CALL_PARAMETERS, RESULT_PARAMETERS, int block_rows, int n_blocks) {
    // The last blocks see the most keys, so they go first.
    const int split = task % ALL_SPLITS, kv_head = task / ALL_SPLITS % n_kv_heads, group = n_heads / n_kv_heads;
    const Block block = find_block(segments, n_segments, n_blocks - 1 - task / ALL_SPLITS / n_kv_heads, block_rows, group);
    if (!block.n_rows) return;
    const Segment segment = OWN_SEGMENT(block.segment);
    const Rules rules = THE_RULES;
    const int first_row = block.first_row, n_rows = block.n_rows, n_tiles = (n_rows + TILE_ROWS - 1) / TILE_ROWS;
    const Span keys = share_of(keys_of_block(rules, segment, block, group), OWN_SPLIT, n_splits, KEYS);

    Tile tiles[MAX_TILES];
    NO_UNROLL for (int row = 0; row < n_tiles * TILE_ROWS; row++) {
        // Spare lanes repeat the last row.
        int real = first_row + min(row, n_rows - 1), query = real / group, head = kv_head * group + real % group, lane = row % TILE_ROWS;
        Tile *tile = tiles + row / TILE_ROWS;
        float16 q[PADDED_K / 16];
        int words[K_WORDS] ALIGNED;
        NO_UNROLL for (int i = 0; i < PADDED_K / 16; i++) q[i] = vload16(i, queries + ((size_t)(segment.first_row + query) * n_heads + head) * PADDED_K);
        ((float *)tile->q_scale)[lane] = to_words(q, words, (int *)tile->q_start + lane) * score_scale * LOG2_E;
        _Pragma("unroll 8") for (int n = 0; n < K_WORDS; n++) ((int *)tile->q[n])[lane] = words[n];
        Span seen = visible_keys(rules, segment, query);
        seen = (Span){max(seen.first, keys.first), min(seen.end, keys.end)};
        ((int *)tile->first_key)[lane] = seen.first, ((int *)tile->end_key)[lane] = seen.end;
        ((int *)tile->position)[lane] = position_of(segment, query);
        ((float *)tile->slope)[lane] = has_alibi ? slopes[head] * LOG2_E : 0;
        tile->bias[lane] = bias_row(rules, segment, query, head);
        if (lane == 0) tile->any.first = seen.first, tile->all.end = seen.end;
        tile->all.first = seen.first, tile->any.end = seen.end;
    }
    NO_UNROLL for (int t = 0; t < n_tiles; t++) {
        EACH_VECTOR tiles[t].top[r] = NO_SCORE, tiles[t].total[r] = 0;
        NO_UNROLL for (int d = 0; d < PADDED_V; d++) EACH_VECTOR tiles[t].out[d][r] = 0;
    }

    Opened opened;
    opened.nan_unless_finite = 0;
    vfloat scores[KEYS][VECS], fade[VECS], gain[VECS];
    vint weights[P_WORDS][VECS];
#if ON_TILES
    configure_tiles();
#endif
    NO_UNROLL for (int start = keys.first / KEYS * KEYS; start < keys.end && keys.first < keys.end; start += KEYS) {
        open_keys(THE_POOL, pages + segment.pages_offset, kv_head, start, keys, &opened);
        NO_UNROLL for (Tile *tile = tiles; tile < tiles + n_tiles; tile++) {
            if (start >= tile->any.end || start + KEYS <= tile->any.first) continue;
            score(tile, &opened, scores);
            apply_rules(&rules, tile, start, keys, scores);
            weigh(tile, &opened, scores, weights, fade, gain);
            gather_values(tile, &opened, weights, fade, gain);
        }
    }
#if ON_TILES
    release_tiles();
#endif

    const float nan_unless_finite = sum16(opened.nan_unless_finite);
    NO_UNROLL for (int t = 0; t < n_tiles; t++) {
        Tile *tile = tiles + t;
        EACH_VECTOR {
            vint seen = tile->top[r] > NO_SCORE;
            gain[r] = (seen ? 1 / tile->total[r] : 0) + nan_unless_finite;
            tile->top[r] = seen ? (tile->top[r] + log2(tile->total[r])) * LN_2 : -INFINITY;
            tile->top[r] += nan_unless_finite;
        }
        NO_UNROLL for (int d = 0; d < PADDED_V; d++) EACH_VECTOR tile->out[d][r] *= gain[r];
        NO_UNROLL for (int lane = 0; lane < min(TILE_ROWS, n_rows - t * TILE_ROWS); lane++) {
            int row = first_row + t * TILE_ROWS + lane, token = segment.first_row + row / group, head = kv_head * group + row % group;
            global float *result = RESULT_ROW(split, token, head);
            _Pragma("unroll 8") for (int d = 0; d < HEAD_V; d++) result[d] = ((const float *)tile->out[d])[lane];
            RESULT_LSE(split, token, head) = ((const float *)tile->top)[lane];
        }
    }
}
