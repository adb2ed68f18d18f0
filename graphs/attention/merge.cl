// The one merge. It joins partial results, each an output and its log-sum-exp, into `out` and `lse`: the splits of a
// decode, or one chunk with the chunks before it (`carry`). A sink is one more part, with its logit as log-sum-exp
// and no output. The last merge (`finish`) counts the sinks and the exact ends, and turns a rotated V back.
// A task is a token and a head.
// Row (part, token, head) of the parts is `part * part_rows + token * token_rows + head * head_rows`.
#define MERGE_PARAMETERS global const uchar *parts, global const float *part_lse, int n_parts, int part_rows, int token_rows,  \
    int head_rows, int row_pitch, int staged, global const int *seen, global const float *part_scale, int n_part_heads,        \
    global float *out, int out_stride, global float *lse, int n_heads, int carry, int finish, int has_sinks, global const float *sinks, \
    global const float *exact, global const float *exact_lse, int n_exact_parts, int exact_rows

// With GROUPED, a task is a work-group, and each of its work-items has every ITEMS-th value.
#if GROUPED
#define N_SUMS ((HEAD_V + ITEMS - 1) / ITEMS)
#define EACH_SUM UNROLL for (int i = 0, at = LOCAL_ID; i < N_SUMS; i++, at += ITEMS) if (HEAD_V % ITEMS == 0 || at < HEAD_V)
typedef float sum_t;
#define LOAD_SUM(row) (row)[at]
#define LOAD_HALF(row) vload_half(at, row)
#define STORE_SUM(value, row) (row)[at] = value

// The Hadamard matrix of order 64 is that of order 8 along each of two axes.
INLINE float rotated(float x, local float *shared) {
    UNROLL for (int step = 1; step < 64; step *= 8) {
        BARRIER;
        shared[LOCAL_ID] = x;
        BARRIER;
        const int own = LOCAL_ID / step % 8;
        x = 0;
        UNROLL for (int j = 0; j < 8; j++) x += (popcount(own & j) & 1 ? -1 : 1) * shared[LOCAL_ID + (j - own) * step];
    }
    return x / 8;
}

WORK_GROUP_SIZE(ITEMS)
kernel void merge_gpu(MERGE_PARAMETERS) {
    local float shared[ITEMS];
    const int task = get_group_id(0);
#else
#define N_SUMS ((HEAD_V + 15) / 16)
#define EACH_SUM NO_UNROLL for (int i = 0; i < N_SUMS; i++)
typedef float16 sum_t;
#define LOAD_SUM(row) load_masked(row, 16 * i, HEAD_V)
#define LOAD_HALF(row) vload_half16(i, row)
#define STORE_SUM(value, row) store_masked(value, row, 16 * i, HEAD_V)

TASK void merge(int task, MERGE_PARAMETERS) {
#endif
    int token = task / n_part_heads, head = task % n_part_heads, first = token * token_rows + head * head_rows;
    out += (size_t)token * out_stride + head * HEAD_V, lse += (size_t)token * n_heads + head;
    // oneDNN gives a row that saw no key the log-sum-exp 0, where it should be minus infinity.
    if (staged && !seen[first]) n_parts = 0;
    float carried = carry ? *lse : -INFINITY, sink = finish && has_sinks ? sinks[head] : -INFINITY;
    float top = MAX(MAX(carried, sink), -FLT_MAX);
    for (int part = 0; part < n_parts; part++) top = MAX(top, part_lse[first + part * part_rows]);
    for (int part = 0; part < n_exact_parts; part++) top = MAX(top, exact_lse[part * exact_rows + task]);

    sum_t sums[N_SUMS];
    float total = exp(carried - top);
    EACH_SUM sums[i] = carry ? LOAD_SUM(out) * total : 0;
    for (int part = 0; part < n_parts; part++) {
        size_t row = first + part * part_rows;
        float weight = exp(part_lse[row] - top), gain = staged ? weight * *part_scale : weight;
        total += weight;
        EACH_SUM {
            sum_t values = HALF_PARTS ? LOAD_HALF((global const half *)parts + row * row_pitch)
                                      : LOAD_SUM((global const float *)parts + row * row_pitch);
            sums[i] = fma(values, (sum_t)gain, sums[i]);
        }
    }
    for (int part = 0; part < n_exact_parts; part++) {
        size_t row = part * exact_rows + task;
        float weight = exp(exact_lse[row] - top);
        total += weight;
        EACH_SUM sums[i] = fma(LOAD_SUM(exact + row * HEAD_V), (sum_t)weight, sums[i]);
    }
    total += exp(sink - top);
#if GROUPED
    if (finish && ROTATION_V) UNROLL for (int i = 0; i < N_SUMS; i++) sums[i] = rotated(sums[i], shared);
    barrier(CLK_GLOBAL_MEM_FENCE);  // all have read `lse`
    if (LOCAL_ID == 0)
#else
    if (finish) rotate_vectors(sums, N_SUMS, ROTATION_V);
#endif
    *lse = total != 0 ? top + log(total) : -INFINITY;
    EACH_SUM STORE_SUM(total != 0 ? sums[i] * (1 / total) : 0, out);
}
