// Makes the dense operands of one oneDNN call: [head][key] rows of K and V, [head][query] rows of Q, and a mask.
// FP16 cannot hold every value, so each of Q, K and V is scaled by the power of two that brings its peak near 2^14.
// The graph's own scale undoes that for Q and K, and the merge for V. Rows past the real ones are zeros.
#define PEAK_Q 0
#define PEAK_K 1
#define PEAK_V 2

#if HALF_STAGING
typedef half staged_t;
#define put16(values, index, row) vstore_half16_rte(values, index, row)
INLINE int shift_for(uint peak) { return fp16_scale_exponent(as_float(peak), -60, 60); }
#else
typedef float staged_t;
#define put16(values, index, row) vstore16(values, index, row)
INLINE int shift_for(uint peak) { return 0; }
#endif
#define PIECES_K (PADDED_K / 16)
#define PIECES_KV (PIECES_K + PADDED_V / 16)

// Magnitudes order as their bits do. Most tasks find a higher peak already there, and skip the atomic.
INLINE void raise_peak(global uint *peak, float16 magnitudes) {
    uint bits = as_uint(max16(magnitudes));
    if (bits > *(volatile global uint *)peak) atomic_max(peak, bits);
}

TASK void clear_peaks(int task, global uint *peaks) { peaks[task] = 0; }

// A chunk starts `skipped` keys past the first that its sequence sees. Its length comes from device memory, so that
// one launch serves every length that is padded alike.
#define CHUNK_PARAMETERS int sequence, int skipped, int padded_keys
#define FIND_CHUNK                             \
    const Segment segment = SEGMENT(sequence); \
    const int first_key = segment.first_key + skipped, n_keys = min(padded_keys, segment.length - first_key)

// A task is 16 values of a key's K or V, and after those 16 values of Q.
TASK void find_peaks(int task, POOL_PARAMETERS, CALL_PARAMETERS, CHUNK_PARAMETERS, global uint *peaks) {
    FIND_CHUNK;
    int row = task / PIECES_KV, piece = task % PIECES_KV;
    if (row >= padded_keys * n_kv_heads) {
        global const float *q = queries + (size_t)segment.first_row * n_heads * PADDED_K;
        return raise_peak(peaks + PEAK_Q, fabs(vload16(task - padded_keys * n_kv_heads * PIECES_KV, q) * score_scale));
    }
    KeyRows rows = rows_at(THE_POOL, pages + segment.pages_offset, row / padded_keys, first_key + min(row % padded_keys, n_keys - 1));
    if (piece < PIECES_K) raise_peak(peaks + PEAK_K, fabs(read_k(rows, piece)));
    else raise_peak(peaks + PEAK_V, fabs(read_v(rows, piece - PIECES_K)));
}

// A task is 16 values of a key's K, and as many of its V.
TASK void stage_keys(int task, POOL_PARAMETERS, CALL_PARAMETERS, CHUNK_PARAMETERS, global const uint *peaks, global uchar *k,
                     global uchar *v) {
    FIND_CHUNK;
    const int pieces = MAX(PADDED_K, PADDED_V) / 16, row = task / pieces, piece = task % pieces, key = row % padded_keys;
    KeyRows rows = rows_at(THE_POOL, pages + segment.pages_offset, row / padded_keys, first_key + min(key, n_keys - 1));
    float k_gain = power_of_two(shift_for(peaks[PEAK_K])), v_gain = power_of_two(shift_for(peaks[PEAK_V]));
    if (piece < PADDED_K / 16) put16(key < n_keys ? read_k(rows, piece) * k_gain : 0, piece, (global staged_t *)k + (size_t)row * PADDED_K);
    if (piece < PADDED_V / 16) put16(key < n_keys ? read_v(rows, piece) * v_gain : 0, piece, (global staged_t *)v + (size_t)row * PADDED_V);
}

#define BLOCK_PARAMETERS int first_query, int padded_queries, int first_head, global int *seen

INLINE Span visible_in_chunk(Rules rules, Segment segment, int query, int first_key, int n_keys) {
    Span keys = visible_keys(rules, segment, query);
    return (Span){max(keys.first, first_key), query < segment.n_rows ? min(keys.end, first_key + n_keys) : 0};
}

// A task is 16 values of a query and head. It also notes whether that row sees any key; with a bias, `stage_mask` decides.
TASK void stage_queries(int task, CALL_PARAMETERS, CHUNK_PARAMETERS, BLOCK_PARAMETERS, global const uint *peaks, global uchar *q,
                        global float *scale, global float *cap, global float *out_scale) {
    FIND_CHUNK;
    int row = task / PIECES_K, query = first_query + row % padded_queries, head = first_head + row / padded_queries;
    int shift = shift_for(peaks[PEAK_Q]);
    global const float *source = queries + ((size_t)(segment.first_row + min(query, segment.n_rows - 1)) * n_heads + head) * PADDED_K;
    put16(vload16(task % PIECES_K, source) * score_scale * power_of_two(shift), task, (global staged_t *)q);
    Span keys = visible_in_chunk(THE_RULES, segment, query, first_key, n_keys);
    if (task % PIECES_K == 0) seen[row] = !has_bias && keys.first < keys.end;
    if (task == 0) {
        *scale = power_of_two(-shift - shift_for(peaks[PEAK_K])) / (softcap != 0 ? softcap : 1);
        *cap = softcap, *out_scale = power_of_two(-shift_for(peaks[PEAK_V]));
    }
}

// A task is 16 keys of one query, and of one head if the heads have masks of their own.
TASK void stage_mask(int task, CALL_PARAMETERS, CHUNK_PARAMETERS, BLOCK_PARAMETERS, global uchar *mask) {
    FIND_CHUNK;
    int row = task / (padded_keys / 16), start = first_key + task % (padded_keys / 16) * 16;
    int query = first_query + row % padded_queries, head = first_head + row / padded_queries;
    Span keys = visible_in_chunk(THE_RULES, segment, query, first_key, n_keys);
    float16 values = IOTA16 + start >= keys.first && IOTA16 + start < keys.end ? (float16)0 : (float16)(-INFINITY);
    if (!has_bias && !has_alibi) return put16(values, task, (global staged_t *)mask);
    UNROLL for (int i = 0; i < 16; i++)
        if (start + i >= keys.first && start + i < keys.end) values[i] = score_offset(THE_RULES, segment, query, head, start + i);
    vstore16(values, task, (global float *)mask);
    if (has_bias && max16(values) > -INFINITY && !seen[row]) atomic_or(seen + row, 1);
}
