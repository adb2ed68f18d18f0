// The parameters that all attention kernels share, and the rules that they all follow: which keys a query sees, what
// is added to its scores, how the keys are divided among tasks, and where the results go. This file has no kernel.
//
// A row is one query and one head. Each kernel gives a row's output and its log-sum-exp (lse), so that results over
// different keys can be merged afterwards.
//
// A quantized cache may have "exact ends": a sequence's first few and latest positions are also kept in FP16 pages.
// The kernel then runs twice, over the quantized keys before a query's "edge" and over the FP16 keys from it on.
//
// Constants from Python:
//   HEAD_V     the head size of V
//   PADDED_K   the head size of Q and K, rounded up to 16

// One sequence of the batch. `Segment` in graphs/cache/batch.py writes the same fields in the same order.
typedef struct {
    int first_row;     // The index of its first query among the batch's tokens.
    int n_rows;        // The number of its queries.
    int length;        // No query sees a key from here on.
    int pages_offset;  // The index of its page 0 in the batch's page table.
    int first_key;     // No query sees a key before this one.
    int position;      // The position of its first query, counted from that of key 0.
    int period;        // The distance between the positions of neighbouring keys.
    int bias_origin;   // The index in `biases` of head 0, query 0 and key 0.
    int bias_row_stride;
    int bias_head_stride;
    int side;       // BEFORE_EDGE or FROM_EDGE, or 0 if the cache has no exact ends.
    int phase;      // The position of key 0.
    int n_exact;    // A query sees at least this many of the latest positions in FP16.
    int edge_step;  // The edge lies at a multiple of this.
    // The queries from the first of these to the last, such as an image's, all see up to the last one's position.
    int first_two_way;
    int last_two_way;
} Segment;
#define BEFORE_EDGE 1
#define FROM_EDGE 2

// `segments` is an array of Segment, `pages` the page table, and `queries` is [token][head][padded head size].
// A `window` or `softcap` of 0 is off. `slopes` has ALiBi's slope for each head.
#define CALL_PARAMETERS                                                                                              \
    global const uchar *segments, int n_segments, global const int *pages, global const float *queries, int n_heads, \
        float score_scale, int causal, int window, float softcap, int has_bias, global const float *biases,          \
        int has_alibi, global const float *slopes

// The keys are divided into `n_splits` splits, each with a result of its own. If `has_first_split` is 1, one more split
// follows them. It has the first keys of the exact ends, which a second array of segments describes.
#define RESULT_PARAMETERS \
    global float *out, int out_stride, global float *lse, int n_tokens, int n_splits, int has_first_split

// A GPU takes a long range of keys in several launches, so that none trips its driver's watchdog.
#define LAUNCH_PARAMETERS int launch, int n_launches

// The row_max of a row that has seen no key yet. It is finite, so that differences are never NaN.
#define NO_SCORE (-FLT_MAX)

// What masks and changes scores. A kernel fills it from its CALL_PARAMETERS.
typedef struct {
    int causal;
    int window;
    int has_bias;
    int has_alibi;
    float softcap;
    global const float *biases;
    global const float *slopes;
} ScoreRules;

// The keys from `first` up to, but not including, `end`.
typedef struct {
    int first;
    int end;
} KeyRange;

INLINE KeyRange intersect(KeyRange a, KeyRange b) {
    return (KeyRange){max(a.first, b.first), min(a.end, b.end)};
}

INLINE Segment segment_at(global const uchar *segments, int index) {
    return ((global const Segment *)segments)[index];
}

INLINE int position_of(Segment segment, int query) {
    return segment.position + query;
}

// Counts the keys at or before `position`. Key j lies at position j * period. The period is 1, unless several devices
// take turns to hold a cache's positions.
INLINE int keys_up_to(Segment segment, int position) {
    const uint past = max(0, position + segment.period);
    return segment.period == 1 ? past : past / segment.period;
}

// Returns the first of the latest keys that the query at `position` sees in FP16.
INLINE int exact_edge(Segment segment, int position) {
    const uint latest_edge = max(0, position + segment.phase + 1 - segment.n_exact);
    return keys_up_to(segment, latest_edge - latest_edge % segment.edge_step - segment.phase - 1);
}

// Neither end of the range ever falls from one query to the next. The kernels rely on that.
INLINE KeyRange visible_keys(ScoreRules rules, Segment segment, int query) {
    const int position = position_of(segment, query);
    KeyRange keys = {segment.first_key, segment.length};
    if (rules.window) {
        keys.first = max(keys.first, keys_up_to(segment, position - rules.window));
    }
    if (rules.causal) {
        const int last_seen = query < segment.first_two_way ? query : max(query, segment.last_two_way);
        keys.end = min(keys.end, keys_up_to(segment, position_of(segment, last_seen)));
    }
    const int edge = exact_edge(segment, position);
    keys.first = max(keys.first, segment.side == FROM_EDGE ? edge : 0);
    keys.end = min(keys.end, segment.side == BEFORE_EDGE ? edge : INT_MAX);
    return keys;
}

// Returns a row's bias, which is indexed by the key's absolute position.
INLINE global const float *bias_row(ScoreRules rules, Segment segment, int query, int head) {
    return rules.biases +
           ((long)segment.bias_origin + query * segment.bias_row_stride + head * segment.bias_head_stride);
}

// Returns what the bias and ALiBi add to a score.
INLINE float score_bias(ScoreRules rules, Segment segment, int query, int head, int key) {
    const float bias = rules.has_bias ? bias_row(rules, segment, query, head)[key] : 0;
    return rules.has_alibi ? fma(rules.slopes[head], (float)(key - position_of(segment, query)), bias) : bias;
}

// What a task or a work-group has to do. Its number counts splits first, then KV heads, and then units.
typedef struct {
    int split;
    int kv_head;
    int unit;  // A sequence in the `split` kernels, and a block of rows in the `tiled` ones.
} Work;

INLINE Work find_work(int task, int n_splits, int has_first_split, int n_kv_heads) {
    const int all_splits = n_splits + has_first_split;
    return (Work){task % all_splits, task / all_splits % n_kv_heads, task / all_splits / n_kv_heads};
}

// Returns a sequence's segment. The extra split, of the first keys, takes it from the second array.
INLINE Segment segment_of_split(global const uchar *segments, int n_segments, int sequence, int split, int n_splits) {
    return segment_at(segments, sequence + (split == n_splits ? n_segments : 0));
}

// Returns one of `n_shares` shares of `keys`. Shares meet at multiples of `step`, and may be empty.
INLINE KeyRange share_of_keys(KeyRange keys, int share, int n_shares, int step) {
    const int origin = keys.first / step * step;
    const int size = ROUND_UP((max(keys.end - origin, 0) + n_shares - 1) / n_shares, step);
    return intersect(keys, (KeyRange){origin + share * size, origin + (share + 1) * size});
}

// Returns a split's share of `keys`. The extra split's keys are no more than one `step`, so share 0 has them all.
INLINE KeyRange keys_of_split(KeyRange keys, int split, int n_splits, int step) {
    return share_of_keys(keys, split == n_splits ? 0 : split, n_splits, step);
}

// Returns a split's share of the keys that fall to this launch.
INLINE KeyRange keys_of_launch(KeyRange keys, int launch, int n_launches, int split, int n_splits, int step) {
    return keys_of_split(share_of_keys(keys, launch, n_launches, step), split, n_splits, step);
}

// A sequence's rows that share a KV head are numbered query by query: row = query * gqa_ratio + head in the group.
// The `tiled` kernels cut them into blocks, and each sequence starts a new block.
typedef struct {
    int sequence;
    int first_row;
    int n_rows;
} RowBlock;

// Finds the batch's block with this `number`. Past the last block, the result has no rows.
INLINE RowBlock find_row_block(global const uchar *segments, int n_segments, int number, int block_rows,
                               int gqa_ratio) {
    for (int sequence = 0; sequence < n_segments; sequence++) {
        const int n_rows = segment_at(segments, sequence).n_rows * gqa_ratio;
        const int first_row = number * block_rows;
        if (first_row < n_rows) {
            return (RowBlock){sequence, first_row, min(block_rows, n_rows - first_row)};
        }
        number -= (n_rows + block_rows - 1) / block_rows;
    }
    return (RowBlock){0, 0, 0};
}

// Returns the keys that any row of the block sees.
INLINE KeyRange keys_of_block(ScoreRules rules, Segment segment, RowBlock block, int gqa_ratio) {
    const int first_key = visible_keys(rules, segment, block.first_row / gqa_ratio).first;
    const int last_query = (block.first_row + block.n_rows - 1) / gqa_ratio;
    return (KeyRange){first_key, visible_keys(rules, segment, last_query).end};
}

INLINE global const float *query_row(global const float *queries, int n_heads, int token, int head) {
    return queries + ((size_t)token * n_heads + head) * PADDED_K;
}

// Where a kernel writes. `out` is [split][token][head][HEAD_V], with `out_stride` floats from one token to the next.
// `lse` is [split][token][head], as a natural logarithm.
typedef struct {
    global float *out;
    int out_stride;
    global float *lse;
    int n_tokens;
    int n_heads;
} Results;

INLINE global float *result_row(Results results, int split, int token, int head) {
    return results.out + ((size_t)split * results.n_tokens + token) * results.out_stride + head * HEAD_V;
}

INLINE global float *result_lse(Results results, int split, int token, int head) {
    return results.lse + (((size_t)split * results.n_tokens + token) * results.n_heads + head);
}

// Returns the log-sum-exp that the launches before this one have left.
INLINE float earlier_lse(Results results, int launch, int split, int token, int head) {
    return launch ? *result_lse(results, split, token, head) : -INFINITY;
}

// A row's new result is acc * acc_factor + the earlier launches' result * earlier_factor.
typedef struct {
    float acc_factor;
    float earlier_factor;
    float lse;
} Normalizer;

// Joins this launch, whose weights add up to row_sum * 2^row_max, with the earlier ones. Their lse is a natural log.
INLINE Normalizer join_launches(float row_max, float row_sum, float earlier) {
    const float new_log2 = row_sum != 0 ? row_max + log2(row_sum) : -INFINITY;
    const float earlier_log2 = earlier * LOG2_E;
    const float highest = fmax(fmax(new_log2, earlier_log2), NO_SCORE);
    const float total = exp2(new_log2 - highest) + exp2(earlier_log2 - highest);
    Normalizer normalizer;
    normalizer.acc_factor = row_sum != 0 ? exp2(new_log2 - highest) / total / row_sum : 0;
    normalizer.earlier_factor = total != 0 ? exp2(earlier_log2 - highest) / total : 0;
    normalizer.lse = (highest + log2(total)) * LN_2;
    return normalizer;
}
