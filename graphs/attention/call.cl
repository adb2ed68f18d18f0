// What every attention kernel is told, and the rules that all of them share: who sees which key, with what bias.
typedef struct {
    int first_row, n_rows, length, pages_offset, first_key, position, period, bias_origin, bias_row_stride, bias_head_stride;
    int side, phase, n_exact, edge_step;
} Segment;
#define BEFORE_EDGE 1
#define FROM_EDGE 2

#define CALL_PARAMETERS global const uchar *segments, int n_segments, global const int *pages, global const float *queries, \
    int n_heads, float score_scale, int causal, int window, float softcap, int has_bias, global const float *biases,      \
    int has_alibi, global const float *slopes
typedef struct { int causal, window, has_bias, has_alibi; float softcap; global const float *biases, *slopes; } Rules;
#define THE_RULES ((Rules){causal, window, has_bias, has_alibi, softcap, biases, slopes})
#define SEGMENT(index) ((global const Segment *)segments)[index]

// A kernel's result for one range of keys: [split][token][head][HEAD_V], and each row's log-sum-exp.
#define RESULT_PARAMETERS global float *out, int out_stride, global float *lse, int n_tokens, int n_splits, int with_first
#define RESULT_ROW(split, token, head) (out + ((size_t)(split) * n_tokens + (token)) * out_stride + (head) * HEAD_V)
#define RESULT_LSE(split, token, head) lse[((size_t)(split) * n_tokens + (token)) * n_heads + (head)]

// Over exact ends, one more split has each sequence's first keys, which a second list of segments describes.
#define ALL_SPLITS (n_splits + with_first)
#define OWN_SPLIT (split == n_splits ? 0 : split)
#define OWN_SEGMENT(index) SEGMENT((index) + (split == n_splits ? n_segments : 0))

typedef struct { int first, end; } Span;

INLINE int position_of(Segment segment, int query) { return segment.position + query; }

// Key j lies at position j * period. The period is 1, unless a cache's positions are dealt out among several devices.
INLINE int keys_up_to(Segment segment, int position) {
    const uint past = max(0, position + segment.period);
    return segment.period == 1 ? past : past / segment.period;
}

INLINE Span visible_keys(Rules rules, Segment segment, int query) {
    int position = position_of(segment, query);
    Span keys = {segment.first_key, segment.length};
    if (rules.window) keys.first = max(keys.first, keys_up_to(segment, position - rules.window));
    if (rules.causal) keys.end = min(keys.end, keys_up_to(segment, position));
    const uint reach = max(0, position + segment.phase + 1 - segment.n_exact);
    const int edge = keys_up_to(segment, reach - reach % segment.edge_step - segment.phase - 1);
    return (Span){max(keys.first, segment.side == FROM_EDGE ? edge : 0), min(keys.end, segment.side == BEFORE_EDGE ? edge : INT_MAX)};
}

// Rows that share a KV head are numbered query by query, and cut into blocks. Each sequence starts a new one.
typedef struct { int segment, first_row, n_rows; } Block;

// Past the last block, it has no rows.
INLINE Block find_block(global const uchar *segments, int n_segments, int number, int block_rows, int group) {
    for (int index = 0; index < n_segments; index++) {
        int n_rows = SEGMENT(index).n_rows * group, first = number * block_rows;
        if (first < n_rows) return (Block){index, first, min(block_rows, n_rows - first)};
        number -= (n_rows + block_rows - 1) / block_rows;
    }
    return (Block){0, 0, 0};
}

INLINE Span keys_of_block(Rules rules, Segment segment, Block block, int group) {
    return (Span){visible_keys(rules, segment, block.first_row / group).first,
                  visible_keys(rules, segment, (block.first_row + block.n_rows - 1) / group).end};
}

// One split's share of `keys`. Shares meet at multiples of `step`, and may be empty.
INLINE Span share_of(Span keys, int split, int n_splits, int step) {
    int origin = keys.first / step * step, size = ROUND_UP((max(keys.end - origin, 0) + n_splits - 1) / n_splits, step);
    return (Span){max(keys.first, origin + split * size), min(keys.end, origin + (split + 1) * size)};
}

// A query's bias, indexed by absolute key position.
INLINE global const float *bias_row(Rules rules, Segment segment, int query, int head) {
    return rules.biases + ((long)segment.bias_origin + query * segment.bias_row_stride + head * segment.bias_head_stride);
}

INLINE float score_offset(Rules rules, Segment segment, int query, int head, int key) {
    float offset = rules.has_bias ? bias_row(rules, segment, query, head)[key] : 0;
    return rules.has_alibi ? fma(rules.slopes[head], (float)(key - position_of(segment, query)), offset) : offset;
}

// The running maximum of a row that has seen no key yet. It is finite, so that differences are never NaN.
#define NO_SCORE (-FLT_MAX)

// A GPU takes a long range of keys in `n_rounds` launches, to stay under its driver's watchdog.
#define ROUND_PARAMETERS int round, int n_rounds
#define OWN_SHARE(keys, step) share_of(share_of(keys, round, n_rounds, step), OWN_SPLIT, n_splits, step)
#define EARLIER_LSE(token, head) (round ? RESULT_LSE(split, token, head) : -INFINITY)

// A row's result is its sums times `gain`, plus the earlier rounds' result times `kept`.
typedef struct { float gain, kept, lse; } Joined;

// This round's weights add up to `total` times 2^top.
INLINE Joined join_rounds(float top, float total, float earlier_lse) {
    const float own = total != 0 ? top + log2(total) : -INFINITY, earlier = earlier_lse * LOG2_E;
    const float highest = fmax(fmax(own, earlier), NO_SCORE), both = exp2(own - highest) + exp2(earlier - highest);
    return (Joined){total != 0 ? exp2(own - highest) / both / total : 0, both != 0 ? exp2(earlier - highest) / both : 0, (highest + log2(both)) * LN_2};
}
