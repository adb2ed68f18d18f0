// Stages the operands of one call of oneDNN's attention, which cannot read a paged or quantized cache. For one chunk of
// a sequence's keys and one block of its queries, these kernels write dense tensors:
//   k, v   [KV head][padded_keys][PADDED_K or PADDED_V]
//   q      [head][padded_queries][PADDED_K], already multiplied by the score scale
//   mask   [padded_queries][padded_keys], or one such matrix for each head, in f32, if there is a bias or ALiBi
// Each task writes 16 values. Padding keys are zeros, and the mask hides them.
//
// FP16 cannot hold every value. So each of Q, K and V is scaled by the power of two that brings its largest magnitude
// (absmax) near 2^14. oneDNN's own scale undoes that for Q and K, and the merge of the results undoes it for V.
//
// Constants from Python:
//   HALF_STAGING         whether the tensors are FP16, not f32
//   PADDED_K, PADDED_V   the head sizes, rounded up to 16

// The entries of the array `absmax`, which holds the bits of three floats.
#define ABSMAX_Q 0
#define ABSMAX_K 1
#define ABSMAX_V 2

// The numbers of 16-value vectors in a row.
#define K_VECTORS (PADDED_K / 16)
#define V_VECTORS (PADDED_V / 16)

// A chunk starts `skipped` keys past the first key that its sequence sees.
#define CHUNK_PARAMETERS int sequence, int skipped, int padded_keys
// `sees_keys` is [head][padded_queries]. It tells the merge which rows saw any key of the chunk.
#define BLOCK_PARAMETERS int first_query, int padded_queries, int first_head, global int *sees_keys

#if HALF_STAGING
typedef half staged_t;

INLINE void store_staged(float16 values, size_t index, global staged_t *row) {
    vstore_half16_rte(values, index, row);
}

INLINE int scale_exponent(uint absmax) {
    return fp16_scale_exponent(as_float(absmax), -60, 60);
}
#else
typedef float staged_t;

INLINE void store_staged(float16 values, size_t index, global staged_t *row) {
    vstore16(values, index, row);
}

INLINE int scale_exponent(uint absmax) {
    return 0;
}
#endif

typedef struct {
    Segment segment;
    int first_key;
    int n_keys;
} Chunk;

// The chunk's length comes from device memory, so that one recorded launch serves all lengths with the same padding.
INLINE Chunk find_chunk(global const uchar *segments, int sequence, int skipped, int padded_keys) {
    const Segment segment = segment_at(segments, sequence);
    const int first_key = segment.first_key + skipped;
    return (Chunk){segment, first_key, min(padded_keys, segment.length - first_key)};
}

// Finds the K and V of the chunk's `key` in the cache. A padding key gets those of the last real one.
INLINE KeyRows rows_in_chunk(Pool pool, global const int *pages, Chunk chunk, int kv_head, int key) {
    return rows_at(pool, pages + chunk.segment.pages_offset, kv_head, chunk.first_key + min(key, chunk.n_keys - 1));
}

// A padding query sees no key.
INLINE KeyRange visible_in_chunk(ScoreRules rules, Chunk chunk, int query) {
    KeyRange keys = visible_keys(rules, chunk.segment, query);
    keys.first = max(keys.first, chunk.first_key);
    keys.end = query < chunk.segment.n_rows ? min(keys.end, chunk.first_key + chunk.n_keys) : 0;
    return keys;
}

// Positive floats are ordered as their bits are. Most tasks find a larger value already there, and skip the atomic.
INLINE void raise_absmax(global uint *absmax, float16 values) {
    const uint bits = as_uint(max16(fabs(values)));
    if (bits > *(volatile global uint *)absmax) {
        atomic_max(absmax, bits);
    }
}

TASK void clear_absmax(int task, global uint *absmax) {
    absmax[task] = 0;
}

// The first tasks each read 16 values of a key's K or V. The rest each read 16 values of the sequence's Q.
TASK void find_absmax(int task, POOL_PARAMETERS, CALL_PARAMETERS, CHUNK_PARAMETERS, global uint *absmax) {
    const Chunk chunk = find_chunk(segments, sequence, skipped, padded_keys);
    const int row = task / (K_VECTORS + V_VECTORS);
    const int vector = task % (K_VECTORS + V_VECTORS);
    const int n_kv_rows = padded_keys * n_kv_heads;
    if (row >= n_kv_rows) {
        global const float *q = query_row(queries, n_heads, chunk.segment.first_row, 0);
        raise_absmax(absmax + ABSMAX_Q, vload16(task - n_kv_rows * (K_VECTORS + V_VECTORS), q) * score_scale);
        return;
    }
    const KeyRows rows = rows_in_chunk(THE_POOL, pages, chunk, row / padded_keys, row % padded_keys);
    if (vector < K_VECTORS) {
        raise_absmax(absmax + ABSMAX_K, read_k(rows, vector));
    } else {
        raise_absmax(absmax + ABSMAX_V, read_v(rows, vector - K_VECTORS));
    }
}

// A task dequantizes 16 values of a key's K, and as many of its V.
TASK void stage_keys(int task, POOL_PARAMETERS, CALL_PARAMETERS, CHUNK_PARAMETERS, global const uint *absmax,
                     global uchar *k, global uchar *v) {
    const Chunk chunk = find_chunk(segments, sequence, skipped, padded_keys);
    const int row = task / MAX(K_VECTORS, V_VECTORS);
    const int vector = task % MAX(K_VECTORS, V_VECTORS);
    const int key = row % padded_keys;
    const KeyRows rows = rows_in_chunk(THE_POOL, pages, chunk, row / padded_keys, key);
    const float k_factor = power_of_two(scale_exponent(absmax[ABSMAX_K]));
    const float v_factor = power_of_two(scale_exponent(absmax[ABSMAX_V]));
    if (vector < K_VECTORS) {
        const float16 values = key < chunk.n_keys ? read_k(rows, vector) * k_factor : 0;
        store_staged(values, vector, (global staged_t *)k + (size_t)row * PADDED_K);
    }
    if (vector < V_VECTORS) {
        const float16 values = key < chunk.n_keys ? read_v(rows, vector) * v_factor : 0;
        store_staged(values, vector, (global staged_t *)v + (size_t)row * PADDED_V);
    }
}

// A task copies 16 values of one query and head. Task 0 also writes three scalars: oneDNN multiplies Q times K by
// `scale`, and with a softcap its tanh by `cap`. The merge multiplies the output by `out_scale`.
TASK void stage_queries(int task, CALL_PARAMETERS, CHUNK_PARAMETERS, BLOCK_PARAMETERS, global const uint *absmax,
                        global uchar *q, global float *scale, global float *cap, global float *out_scale) {
    const ScoreRules rules = {causal, window, has_bias, has_alibi, softcap, biases, slopes};
    const Chunk chunk = find_chunk(segments, sequence, skipped, padded_keys);
    const int row = task / K_VECTORS;
    const int query = first_query + row % padded_queries;
    const int head = first_head + row / padded_queries;
    const int q_exponent = scale_exponent(absmax[ABSMAX_Q]);
    const int token = chunk.segment.first_row + min(query, chunk.segment.n_rows - 1);
    const float16 values = vload16(task % K_VECTORS, query_row(queries, n_heads, token, head));
    store_staged(values * score_scale * power_of_two(q_exponent), task, (global staged_t *)q);

    // A bias can hide any key, so with one it is `stage_mask` that sets `sees_keys`.
    const KeyRange visible = visible_in_chunk(rules, chunk, query);
    if (task % K_VECTORS == 0) {
        sees_keys[row] = !has_bias && visible.first < visible.end;
    }
    if (task == 0) {
        *scale = power_of_two(-q_exponent - scale_exponent(absmax[ABSMAX_K])) / (softcap != 0 ? softcap : 1);
        *cap = softcap;
        *out_scale = power_of_two(-scale_exponent(absmax[ABSMAX_V]));
    }
}

// A task writes the mask of 16 keys for one query, and for one head if each head has a mask.
TASK void stage_mask(int task, CALL_PARAMETERS, CHUNK_PARAMETERS, BLOCK_PARAMETERS, global uchar *mask) {
    const ScoreRules rules = {causal, window, has_bias, has_alibi, softcap, biases, slopes};
    const Chunk chunk = find_chunk(segments, sequence, skipped, padded_keys);
    const int row = task / (padded_keys / 16);
    const int start = chunk.first_key + task % (padded_keys / 16) * 16;
    const int query = first_query + row % padded_queries;
    const int head = first_head + row / padded_queries;
    const KeyRange visible = visible_in_chunk(rules, chunk, query);
    const int16 keys = IOTA16 + start;
    float16 values = keys >= visible.first && keys < visible.end ? (float16)0 : (float16)(-INFINITY);
    if (!has_bias && !has_alibi) {
        store_staged(values, task, (global staged_t *)mask);
        return;
    }
    UNROLL
    for (int i = 0; i < 16; i++) {
        const int key = start + i;
        if (key >= visible.first && key < visible.end) {
            values[i] = score_bias(rules, chunk.segment, query, head, key);
        }
    }
    vstore16(values, task, (global float *)mask);
    if (has_bias && max16(values) > -INFINITY && !sees_keys[row]) {
        atomic_or(sees_keys + row, 1);
    }
}
