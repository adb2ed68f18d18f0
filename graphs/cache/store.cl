// All that happens between the projections and attention. Q and K get RoPE and the rotation, V the rotation; Q goes to
// a dense buffer, and K and V are quantized into their slots. A task is SHARE vectors of one head of Q, K or V of one
// token: the whole head on a CPU, and on a GPU one block, which fits a work-item's registers.
// K and V also go to their page's exact twin. Those of a centred type go there alone, until fp16_pages.cl seals the page.
#define VECTORS_K (PADDED_K / 16)
#define VECTORS_V (PADDED_V / 16)
#define SHARES ((MAX(VECTORS_K, VECTORS_V) + SHARE - 1) / SHARE)
#define SIDES (LATENT ? 1 : 2)
#define ROPE_AT (LATENT ? HEAD_V : 0)

// `table` is null for V, which does not turn.
INLINE float16 load_turned(global const float *head, const int size, global const float *table, int i) {
    float16 x = load_masked(head, 16 * i, size);
#if ROPE_DIMS
    head += ROPE_AT, i -= ROPE_AT / 16;
    if (!table || i < 0 || 16 * i >= ROPE_DIMS) return x;
#if ROPE_DIMS % (INTERLEAVED ? 16 : 32) == 0
    float16 partner = INTERLEAVED ? x.s1032547698badcfe : vload16((i + ROPE_DIMS / 32) % (ROPE_DIMS / 16), head);
    x = fma(x, vload16(i, table), partner * vload16(i, table + ROPE_DIMS));
#else
    UNROLL for (int lane = 0, at = 16 * i; lane < 16; lane++, at++)
        if (at < ROPE_DIMS) x[lane] = fma(x[lane], table[at], head[INTERLEAVED ? at ^ 1 : (at + ROPE_DIMS / 2) % ROPE_DIMS] * table[ROPE_DIMS + at]);
#endif
#endif
    return x;
}

#if SHARE == 2
#define EACH_PIECE(piece, size) UNROLL for (int i = 0; i < 32 / piece; i++) if (16 * first + i * piece < size)

// The Hadamard matrix is a Kronecker product, so one block of the result is the rotation of a signed sum of blocks.
// Summing them again for each block spares the work-items any exchange.
INLINE void load_share(float16 *x, global const float *head, const int size, global const float *table, int first, const int order) {
    const int blocks = MAX(order / 32, 1), own = first / 2 % blocks;
    x[0] = x[1] = 0;
    NO_UNROLL for (int j = 0; j < blocks; j++)
        UNROLL for (int i = 0; i < 2; i++)
            x[i] += load_turned(head, size, table, first + 2 * (j - own) + i) * (popcount(own & j) & 1 ? -1.0f : 1.0f);
    if (!order) return;
    float16 a = rotate_lanes(x[0], order), b = rotate_lanes(x[1], order);
    x[0] = a + b, x[1] = a - b;
}
#else
#define EACH_PIECE(piece, size) NO_UNROLL for (int i = 0; i < size / piece; i++)

INLINE void load_share(float16 *x, global const float *head, const int size, global const float *table, int first, const int order) {
    NO_UNROLL for (int i = 0; i < (size + 15) / 16; i++) x[i] = load_turned(head, size, table, i);
    rotate_vectors(x, (size + 15) / 16, order);
}
#endif

TASK void store(int task, POOL_PARAMETERS, global const int *slots, int n_q, int n_kv, global const float *q, int q_stride,
                global const float *k, int k_stride, global const float *v, int v_stride, global const float *table,
                int table_stride, global float *queries, global const int *fp16_slots, global uchar *twin_slab,
                global const ulong *twin_slabs, int twin_slab_shift) {
    const int first = task % SHARES * SHARE, head = task / SHARES % (n_q + SIDES * n_kv) - n_q;  // the head is negative for Q
    const size_t token = task / SHARES / (n_q + SIDES * n_kv);
    if (first >= (head < n_kv ? VECTORS_K : VECTORS_V)) return;
    if (head >= 0 && slots[token] < 0) return;  // another device keeps this position
    float16 x[SHARE];
    if (head < n_kv) {
        global const float *source = head < 0 ? q + token * q_stride + (head + n_q) * HEAD_K : k + token * k_stride + head * HEAD_K;
        load_share(x, source, HEAD_K, table + token * table_stride, first, ROTATION_K);
    }
    if (head < 0) {
        const float gain = ROPE_DIMS ? table[token * table_stride + 2 * ROPE_DIMS] : 1;
        EACH_PIECE(16, PADDED_K) vstore16(x[i] * gain, first + i, queries + (token * n_q + head + n_q) * PADDED_K);
        return;
    }
    KeyRows rows = rows_in_page(THE_POOL, slots[token] >> page_shift, head % n_kv, slots[token]);
#if TWINS
    const twin_Pool twins = {twin_slab, twin_slabs, twin_slab_shift, page_shift, n_kv_heads};
    twin_KeyRows twin = twin_rows_in_page(twins, fp16_slots[token] >> page_shift, head % n_kv, fp16_slots[token]);
#endif
    if (head < n_kv) {
#if TWINS
        EACH_PIECE(16, PADDED_K) twin_k_quantize(twin.k, first + i, x + i);
#endif
#if !k_CENTRED
        EACH_PIECE(k_QUANTIZE_SIZE, PADDED_K) k_quantize(rows.k, 16 * first / k_QUANTIZE_SIZE + i, x + i * k_QUANTIZE_SIZE / 16);
#endif
        return;
    }
    load_share(x, v + token * v_stride + (head - n_kv) * HEAD_V, HEAD_V, 0, first, ROTATION_V);
#if TWINS
    EACH_PIECE(16, PADDED_V) twin_v_quantize(twin.v, first + i, x + i);
#endif
#if !v_CENTRED
    EACH_PIECE(v_QUANTIZE_SIZE, PADDED_V) v_quantize(rows.v, 16 * first / v_QUANTIZE_SIZE + i, x + i * v_QUANTIZE_SIZE / 16);
#endif
}
