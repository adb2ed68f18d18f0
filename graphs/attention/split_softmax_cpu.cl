// Online softmax, in base 2, for the CPU kernels that take few rows: split_cpu.cl and sparse_cpu.cl. A row is one query
// and one head, and its `scores` are those of BLOCK_N keys. This file follows split_values_cpu.cl.

// One row and its softmax state.
typedef struct {
    float16 row_sum;  // Its 16 lanes are added up at the end.
    float row_max;
    int query;
    int head;
    KeyRange visible;
} Row;

// Returns zeros if the visible scores are all finite, and otherwise a NaN. A key that has overflowed its cache type has
// no finite score, and exp2_16 would turn that into a plausible weight.
INLINE float16 nan_unless_finite(const float *scores, KeyRange visible) {
    float16 zeros = 0;
    if (visible.end - visible.first == BLOCK_N) {
        UNROLL
        for (int i = 0; i < BLOCK_N / 16; i++) {
            zeros += 0 * vload16(i, scores);
        }
    } else {
        NO_UNROLL
        for (int i = 0; i < BLOCK_N / 16; i++) {
            const int16 keys = IOTA16 + 16 * i;
            zeros += keys >= visible.first && keys < visible.end ? 0 * vload16(i, scores) : 0;
        }
    }
    return zeros;
}

INLINE void apply_softcap(ScoreRules rules, float *scores) {
    if (rules.softcap != 0) {
        NO_UNROLL
        for (int i = 0; i < BLOCK_N / 16; i++) {
            vstore16(softcap16(vload16(i, scores), rules.softcap * LOG2_E), i, scores);
        }
    }
}

INLINE void apply_mask(KeyRange visible, float *scores) {
    if (visible.end - visible.first < BLOCK_N) {
        NO_UNROLL
        for (int i = 0; i < BLOCK_N / 16; i++) {
            const int16 keys = IOTA16 + 16 * i;
            vstore16(keys >= visible.first && keys < visible.end ? vload16(i, scores) : -INFINITY, i, scores);
        }
    }
}

// Turns masked scores into weights, in place. Returns the factor by which the row's accumulator must be rescaled.
INLINE float update_softmax(Row *row, float *scores) {
    float16 maxima = row->row_max;
    UNROLL
    for (int i = 0; i < BLOCK_N / 16; i++) {
        maxima = MAX(maxima, vload16(i, scores));
    }
    const float new_max = max16(maxima);
    // The polynomial misses 1 by a bit, and keys that only a later query sees must leave this row as it is.
    const float rescale = row->row_max == new_max ? 1 : exp2_8((float8)(row->row_max - new_max)).s0;
    float16 row_sum = row->row_sum * rescale;
    NO_UNROLL
    for (int i = 0; i < BLOCK_N / 16; i++) {
        const float16 weights = exp2_16(vload16(i, scores) - new_max);
        row_sum += weights;
        vstore16(weights, i, scores);
    }
    row->row_max = new_max;
    row->row_sum = row_sum;
    return rescale;
}

// Writes a row's output and log-sum-exp.
INLINE void write_row(const Row *row, const Accumulator *acc, Results results, int split, int token) {
    const float row_sum = sum16(row->row_sum);
    const bool saw_keys = row->row_max > NO_SCORE || isnan(row_sum);
    const float factor = saw_keys ? 1 / row_sum : 0;
    NO_UNROLL
    for (int i = 0; i < PADDED_V / 16; i++) {
        store_masked(read_accumulator(acc, i) * factor, result_row(results, split, token, row->head), 16 * i, HEAD_V);
    }
    *result_lse(results, split, token, row->head) = saw_keys ? (row->row_max + log2(row_sum)) * LN_2 : -INFINITY;
}
