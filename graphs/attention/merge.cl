// The one merge. It joins partial results, each an output and its log-sum-exp, into `out` and `lse`: the splits of a
// decode, or one chunk with the chunks before it (`carry`). A sink is one more part, with its logit as log-sum-exp
// and no output. The last merge (`finish`) counts the sinks and turns a rotated V back. A task is a token and a head.
// Row (part, token, head) of the parts is `part * part_rows + token * token_rows + head * head_rows`.
#define VECTORS_V ((HEAD_V + 15) / 16)

TASK void merge(int task, global const uchar *parts, global const float *part_lse, int n_parts, int part_rows, int token_rows,
                int head_rows, int row_pitch, int staged, global const int *seen, global const float *part_scale,
                int n_part_heads, global float *out, int out_stride, global float *lse, int n_heads, int carry, int finish,
                int has_sinks, global const float *sinks) {
    int token = task / n_part_heads, head = task % n_part_heads, first = token * token_rows + head * head_rows;
    out += (size_t)token * out_stride + head * HEAD_V, lse += (size_t)token * n_heads + head;
    // oneDNN gives a row that saw no key the log-sum-exp 0, where it should be minus infinity.
    if (staged && !seen[first]) n_parts = 0;
    float carried = carry ? *lse : -INFINITY, sink = finish && has_sinks ? sinks[head] : -INFINITY;
    float top = LARGER(LARGER(carried, sink), -FLT_MAX);
    for (int part = 0; part < n_parts; part++) top = LARGER(top, part_lse[first + part * part_rows]);

    float16 sums[VECTORS_V];
    float total = exp(carried - top);
    ROLLED for (int i = 0; i < VECTORS_V; i++) sums[i] = carry ? load_within(out, 16 * i, HEAD_V) * total : 0;
    ROLLED for (int part = 0; part < n_parts; part++) {
        size_t row = first + part * part_rows;
        float weight = exp(part_lse[row] - top), gain = staged ? weight * *part_scale : weight;
        total += weight;
        ROLLED for (int i = 0; i < VECTORS_V; i++) {
#if HALF_PARTS
            float16 values = vload_half16(i, (global const half *)parts + row * row_pitch);
#else
            float16 values = load_within((global const float *)parts + row * row_pitch, 16 * i, HEAD_V);
#endif
            sums[i] = fma(values, (float16)gain, sums[i]);
        }
    }
    total += exp(sink - top);
    if (finish) rotate_vectors(sums, VECTORS_V, ROTATION_V);
    ROLLED for (int i = 0; i < VECTORS_V; i++) store_within(total > 0 ? sums[i] * (1 / total) : 0, out, 16 * i, HEAD_V);
    *lse = total > 0 ? top + log(total) : -INFINITY;
}
