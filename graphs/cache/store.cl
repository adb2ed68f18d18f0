// All that happens between the projections and attention. Q and K get RoPE and the rotation, V the rotation; Q goes to
// a dense buffer, and K and V are quantized into their slots. A task is one head of Q, K or V of one token.
#define VECTORS_K (PADDED_K / 16)
#define VECTORS_V (PADDED_V / 16)

INLINE void load_turned(float16 *x, global const float *head, global const float *table) {
    ROLLED for (int i = 0; i < VECTORS_K; i++) x[i] = load_within(head, 16 * i, HEAD_K);
#if ROPE_DIMS && ROPE_DIMS % (INTERLEAVED ? 16 : 32) == 0
    ROLLED for (int i = 0; i < ROPE_DIMS / 16; i++) {
        float16 partner = INTERLEAVED ? x[i].s1032547698badcfe : vload16((i + ROPE_DIMS / 32) % (ROPE_DIMS / 16), head);
        x[i] = fma(x[i], vload16(i, table), partner * vload16(i, table + ROPE_DIMS));
    }
#elif ROPE_DIMS
    for (int i = 0; i < ROPE_DIMS; i++) {
        float partner = head[INTERLEAVED ? i ^ 1 : (i + ROPE_DIMS / 2) % ROPE_DIMS];
        ((float *)x)[i] = fma(head[i], table[i], partner * table[ROPE_DIMS + i]);
    }
#endif
    rotate_vectors(x, VECTORS_K, ROTATION_K);
}

TASK void store(int task, POOL_PARAMETERS, global const int *slots, int n_q, int n_kv, global const float *q, int q_stride,
                global const float *k, int k_stride, global const float *v, int v_stride, global const float *table,
                int table_stride, global float *queries) {
    size_t token = task / (n_q + 2 * n_kv);
    int head = task % (n_q + 2 * n_kv) - n_q;  // negative for Q
    float16 x[LARGER(VECTORS_K, VECTORS_V)];
    if (head < n_kv) {
        global const float *source = head < 0 ? q + token * q_stride + (head + n_q) * HEAD_K : k + token * k_stride + head * HEAD_K;
        load_turned(x, source, table + token * table_stride);
    }
    if (head < 0) {
        ROLLED for (int i = 0; i < VECTORS_K; i++) vstore16(x[i], i, queries + (token * n_q + head + n_q) * PADDED_K);
        return;
    }
    KeyRows rows = rows_in_page(THE_POOL, slots[token] >> page_shift, head % n_kv, slots[token]);
    if (head < n_kv) {
        ROLLED for (int i = 0; i < PADDED_K / k_PIECE; i++) k_write_piece(rows.k, i, x + i * k_PIECE / 16);
        return;
    }
    ROLLED for (int i = 0; i < VECTORS_V; i++) x[i] = load_within(v + token * v_stride + (head - n_kv) * HEAD_V, 16 * i, HEAD_V);
    rotate_vectors(x, VECTORS_V, ROTATION_V);
    ROLLED for (int i = 0; i < PADDED_V / v_PIECE; i++) v_write_piece(rows.v, i, x + i * v_PIECE / 16);
}
