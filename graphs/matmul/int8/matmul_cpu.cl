// The int8 matmul for CPUs. A task requantizes one panel of its weight rows into memory that stays in its core's L2,
// passes all tokens over it, and goes on to the next panel. Products are integers for a whole panel.
//
// The rows come in strips of GROUPS * LANES, and the tokens in tiles of TOKENS. A tile meets all strips before the next
// one comes, so a task reads each token from beyond L2 only once. layout_cpu.cl describes the tokens, weights_cpu.cl
// requantizes, and products_cpu.cl or products_amx_cpu.cl has the inner loop.
//
// Constants from cpu.py: GROUPS, TOKENS, and MAX_TASK_ROWS.
#define STRIP_ROWS (GROUPS * LANES)

// A Panel is a task's requantized weights.
typedef struct {
    vint *words;  // They lie as [strip][word of four columns][group].
    int n_chunks;
    int n_strips;
    vfloat scales[MAX_TASK_ROWS / LANES];
    vfloat biases[MAX_TASK_ROWS / LANES];
} Panel;

INLINE vint *strip_words(const Panel *panel, int strip) {
    return panel->words + strip * panel->n_chunks * (CHUNK_COLUMNS / 4) * GROUPS;
}

// Scales the sums of `n_tokens` and one strip, and stores them in `out` or adds them to it.
INLINE void store_tile(const vint sums[][GROUPS], int n_tokens, global const TokenScale *token_scales,
                       const Panel *panel, int strip, global float *out, int out_stride, bool accumulate) {
    NO_UNROLL
    for (int t = 0; t < n_tokens; t++) {
        UNROLL
        for (int g = 0; g < GROUPS; g++) {
            global float *results = out + (size_t)t * out_stride + g * LANES;
            const int group = strip * GROUPS + g;
            const vfloat before = accumulate ? panel->biases[group] + load_lanes(results) : panel->biases[group];
            const vfloat scaled = TO_FLOATS(sums[t][g]) * panel->scales[group];
            store_lanes(fma(scaled, (vfloat)token_scales[t].scale, before), results);
        }
    }
}

// Multiplies `panel` by all tokens.
INLINE void multiply_panel(const Panel *panel, global const Chunk *x, global const TokenScale *scales, int n_tokens,
                           global float *out, int out_stride, bool accumulate) {
    NO_UNROLL
    for (int token = 0; token < n_tokens; token += TOKENS) {
        const int tile_tokens = min(TOKENS, n_tokens - token);
        NO_UNROLL
        for (int strip = 0; strip < panel->n_strips; strip++) {
            global float *results = out + (size_t)token * out_stride + strip * STRIP_ROWS;
            NO_UNROLL
            for (int t = 0; t < tile_tokens; t++) {
                UNROLL
                for (int row = 0; row < STRIP_ROWS; row += 16) {
                    PREFETCH_L2(results + (size_t)t * out_stride + row);
                }
            }
            vint sums[TOKENS][GROUPS];
            multiply_tile(strip_words(panel, strip), x, scales + token, panel->n_chunks, strip, sums);
            store_tile(sums, tile_tokens, scales + token, panel, strip, results, out_stride, accumulate);
        }
        x += TOKENS * panel->n_chunks;
    }
}

// This is room for one panel of a group of mapped rows, once it is interleaved.
typedef struct {
    uchar bytes[MAPPED ? PANEL_COLUMNS / 32 / SPAN_SUBS * GROUP_SPAN_BYTES : 1] ALIGNED;
} PanelSpans;

// Returns the first block of a group's `n_subs` interleaved sub-blocks from `first_sub` on.
INLINE block_t panel_of_group(WeightRows rows, int group, int first_sub, int n_subs, PanelSpans *spans) {
#if MAPPED
    NO_UNROLL
    for (uint sub = 0; sub < n_subs; sub++) {
        prefetch_later_group(rows, group, 1, first_sub + sub);
        if (sub % SPAN_SUBS == 0) {
            repack_span(rows, group, first_sub + sub, spans->bytes + sub / SPAN_SUBS * GROUP_SPAN_BYTES);
        }
    }
    return as_block(spans);
#else
    return rows.start + (size_t)group * LANES * rows.row_bytes + first_sub / SPAN_SUBS * GROUP_SPAN_BYTES;
#endif
}

// A task takes `task_rows` of the `weights`. `affine` has a factor for each row's results, and `affine_stride` further
// on a bias, unless that stride is 0. Each worker has `worker_bytes` of `workspace`: first for the rotated values of a
// group, and from `words_offset` on for a panel. If the batch `is_padded`, `real_count` has its real tokens.
TASK void matmul_int8(int task, global const uchar *weights, int task_rows, int columns, int hadamard_size,
                      global const Chunk *codes, global const TokenScale *scales, int n_tokens, int padded_tokens,
                      int is_padded, global const int *real_count, global float *out, int out_stride, int accumulate,
                      global const float *affine, int affine_stride, global uchar *workspace, int worker_bytes,
                      int words_offset, global ulong *damage) {
    n_tokens = is_padded ? *real_count : n_tokens;
    const int first_row = task * task_rows;
    const WeightRows rows = weight_rows(weights, first_row, columns, damage);
    PanelSpans spans;
    // The helpers serve the stack too, so they take private pointers. A CPU has only one address space.
    const ulong own_memory = (ulong)(workspace + WORKER * worker_bytes);
    vshort *rotated = (vshort *)own_memory;
    Panel panel;
    panel.words = (vint *)(own_memory + words_offset);
    panel.n_strips = task_rows / STRIP_ROWS;
    begin_products();
    NO_UNROLL
    for (int index = 0; index * PANEL_COLUMNS < columns; index++) {
        const int first_column = index * PANEL_COLUMNS;
        const int panel_columns = min(PANEL_COLUMNS, columns - first_column);
        panel.n_chunks = chunks_in(panel_columns);
        short16 signs[PANEL_COLUMNS / 16];
        write_signs(first_column, panel_columns, signs);
        NO_UNROLL
        for (int group = 0; group < task_rows / LANES; group++) {
            const block_t start = panel_of_group(rows, group, first_column / 32, panel_columns / 32, &spans);
            vint *words = strip_words(&panel, group / GROUPS) + group % GROUPS;
            panel.scales[group] = requantize_group(start, panel_columns, hadamard_size, (int *)signs, rotated, words);
            panel.biases[group] = 0;
            global const float *factors = affine + first_row + group * LANES;
            if (affine_stride) {
                panel.scales[group] *= load_lanes(factors);
            }
            if (affine_stride && index == 0) {
                panel.biases[group] = load_lanes(factors + affine_stride);
            }
        }
        global const Chunk *x = codes + tile_start(index, panel.n_chunks, 0, padded_tokens);
        multiply_panel(&panel, x, scales + index * padded_tokens, n_tokens, out + first_row, out_stride,
                       accumulate || index > 0);
    }
    end_products();
}
