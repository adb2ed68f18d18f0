// The one kernel between the Q, K and V projections and attention. It follows pool.cl and hadamard.cl.
//   Q gets RoPE and the Hadamard rotation, and goes to `queries`, which is [token][head][PADDED_K].
//   K gets RoPE and the rotation, and is quantized into the token's slot of the KV cache.
//   V gets the rotation, and is quantized into the same slot.
//
// A task is TASK_VECTORS vectors of 16 values, from one head of Q, K or V of one token. On a CPU that is the whole
// head. On a GPU it is one block of 32 values, which fits a work-item's registers.
//
// A quantized cache may keep a sequence's first and last positions (its exact ends) in FP16 pages too, and then every
// K and V is also written there. The centred types (kv4, kv3, kv2) need a whole page's mean, so their rows go to the
// FP16 page alone, and fp16_pages.cl quantizes that page when it is full.
//
// Constants from Python:
//   HEAD_K, HEAD_V, PADDED_K, PADDED_V  the head sizes, and the same rounded up to 16
//   LATENT                  1 for latent attention (MLA): V is the start of K, and RoPE applies to the rest of K
//   TASK_VECTORS            see above
//   ROPE_DIMS               the number of a head's values that RoPE applies to, or 0
//   INTERLEAVED             1 if RoPE's pairs are neighbours, and 0 if they lie ROPE_DIMS / 2 apart (NeoX)
//   ROTATION_K, ROTATION_V  the order of the Hadamard matrix, or 0 for no rotation
//   HAS_FP16_PAGES          1 if there are FP16 pages. Names that start with fp16_ are then pool.cl's, for those pages
// Names that start with k_ or v_ come from the formats of K and V. Their `quantize` writes QUANTIZE_SIZE values.

#define VECTORS_K (PADDED_K / 16)
#define VECTORS_V (PADDED_V / 16)
#define TASKS_PER_HEAD ((MAX(VECTORS_K, VECTORS_V) + TASK_VECTORS - 1) / TASK_VECTORS)
#define ROPE_START (LATENT ? HEAD_V : 0)

#if ROPE_DIMS
// Loads the NeoX partners of one vector lane by lane. With a variable `vector`, that would spill a GPU's registers.
INLINE float16 gather_partners(global const float *head, const int vector) {
    float16 partners;
    UNROLL
    for (int lane = 0; lane < 16; lane++) {
        partners[lane] = head[(16 * vector + lane + ROPE_DIMS / 2) % ROPE_DIMS];
    }
    return partners;
}
#endif

// Loads a head's values from 16 * vector on, and applies RoPE to them. `rope` is null for V, which gets none.
// `rope` holds ROPE_DIMS cosines and then ROPE_DIMS signed sines: a value becomes value * cosine + partner * sine.
INLINE float16 load_with_rope(global const float *head, const int size, global const float *rope, int vector) {
    float16 x = load_masked(head, 16 * vector, size);
#if ROPE_DIMS
    head += ROPE_START;
    vector -= ROPE_START / 16;
    if (!rope || vector < 0 || 16 * vector >= ROPE_DIMS) {
        return x;
    }
#if ROPE_DIMS % (INTERLEAVED ? 16 : 32) == 0
    // The partners of a whole vector are a whole vector.
    const int partner_vector = (vector + ROPE_DIMS / 32) % (ROPE_DIMS / 16);
    const float16 partners = INTERLEAVED ? x.s1032547698badcfe : vload16(partner_vector, head);
    x = fma(x, vload16(vector, rope), partners * vload16(vector, rope + ROPE_DIMS));
#else
    float16 partners;
    if (INTERLEAVED) {
        partners = x.s1032547698badcfe;
    } else if (vector == ROPE_DIMS / 32) {  // This vector may reach into the second half.
        partners = gather_partners(head, ROPE_DIMS / 32);
    } else if (vector == ROPE_DIMS / 16) {  // This one reaches past the end.
        partners = gather_partners(head, ROPE_DIMS / 16);
    } else {
        partners = vload16(vector, head + (vector < ROPE_DIMS / 32 ? ROPE_DIMS / 2 : -ROPE_DIMS / 2));
    }
    // The last vector of sines ends within the padding of the table's row.
    const float16 turned = fma(x, vload16(vector, rope), partners * vload16(vector, rope + ROPE_DIMS));
    x = IOTA16 < ROPE_DIMS - 16 * vector ? turned : x;
#endif
#endif
    return x;
}

// There are two versions of these, for a task of one block and for a task of a whole head:
//   load_rotated    fills `x` with the task's vectors, from `first_vector` on, after RoPE and the rotation.
//   FOR_EACH_PIECE  loops `i` over the task's pieces of `piece_size` values, in a head of `size` values.
#if TASK_VECTORS == 2
#define FOR_EACH_PIECE(i, first_vector, piece_size, size) \
    UNROLL                                                \
    for (int i = 0; i < 32 / piece_size; i++)             \
        if (16 * first_vector + i * piece_size < size)

// The Hadamard matrix is a Kronecker product, so one block of the result is the rotation of a signed sum of blocks.
// Each task sums them again for its own block, and so the work-items need to exchange nothing.
INLINE void load_rotated(float16 *x, global const float *head, const int size, global const float *rope,
                         int first_vector, const int order) {
    const int n_blocks = MAX(order / 32, 1);
    const int task_block = first_vector / 2 % n_blocks;
    x[0] = 0;
    x[1] = 0;
    NO_UNROLL
    for (int block = 0; block < n_blocks; block++) {
        UNROLL
        for (int i = 0; i < 2; i++) {
            const float16 values = load_with_rope(head, size, rope, first_vector + 2 * (block - task_block) + i);
            const float sign = popcount(task_block & block) & 1 ? -1.0f : 1.0f;
            x[i] += values * sign;
        }
    }
    if (!order) {
        return;
    }
    const float16 low = rotate_lanes(x[0], order);
    const float16 high = rotate_lanes(x[1], order);
    x[0] = low + high;
    x[1] = low - high;
}
#else
#define FOR_EACH_PIECE(i, first_vector, piece_size, size) \
    NO_UNROLL                                             \
    for (int i = 0; i < size / piece_size; i++)

INLINE void load_rotated(float16 *x, global const float *head, const int size, global const float *rope,
                         int first_vector, const int order) {
    const int n_vectors = (size + 15) / 16;
    NO_UNROLL
    for (int i = 0; i < n_vectors; i++) {
        x[i] = load_with_rope(head, size, rope, i);
    }
    rotate_vectors(x, n_vectors, order);
}
#endif

// `q`, `k`, `v` and `rope` have a row for each token. `n_q` and `n_kv` count heads, and either may be 0.
// A token's slot is `page * page size + offset`, or -1 if it is padding or another device keeps its position.
TASK void store(int task, POOL_PARAMETERS, global const int *slots, int n_q, int n_kv, global const float *q,
                int q_stride, global const float *k, int k_stride, global const float *v, int v_stride,
                global const float *rope, int rope_stride, global float *queries, global const int *fp16_slots,
                global uchar *fp16_slab, global const ulong *fp16_slabs, int fp16_slab_shift) {
    // A token's heads are numbered from -n_q on: first those of Q, from 0 those of K, and from n_kv those of V.
    const int heads_per_token = n_q + (LATENT ? 1 : 2) * n_kv;
    const int first_vector = task % TASKS_PER_HEAD * TASK_VECTORS;
    const int head = task / TASKS_PER_HEAD % heads_per_token - n_q;
    const size_t token = task / TASKS_PER_HEAD / heads_per_token;
    const bool is_q = head < 0;
    const bool is_v = head >= n_kv;
    if (first_vector >= (is_v ? VECTORS_V : VECTORS_K)) {
        return;
    }
    if (!is_q && slots[token] < 0) {
        return;
    }

    float16 x[TASK_VECTORS];
    if (!is_v) {
        global const float *source =
            is_q ? q + token * q_stride + (head + n_q) * HEAD_K : k + token * k_stride + head * HEAD_K;
        load_rotated(x, source, HEAD_K, rope + token * rope_stride, first_vector, ROTATION_K);
    }
    if (is_q) {
        // Some models scale a query by its position. That factor follows the sines.
        const float factor = ROPE_DIMS ? rope[token * rope_stride + 2 * ROPE_DIMS] : 1;
        global float *query = queries + (token * n_q + head + n_q) * PADDED_K;
        FOR_EACH_PIECE(i, first_vector, 16, PADDED_K) {
            vstore16(x[i] * factor, first_vector + i, query);
        }
        return;
    }

    const int kv_head = is_v ? head - n_kv : head;
    const KeyRows rows = rows_in_page(THE_POOL, slots[token] >> page_shift, kv_head, slots[token]);
#if HAS_FP16_PAGES
    const fp16_Pool fp16_pool = {fp16_slab, fp16_slabs, fp16_slab_shift, page_shift, n_kv_heads};
    const int fp16_slot = fp16_slots[token];
    const fp16_KeyRows fp16_rows = fp16_rows_in_page(fp16_pool, fp16_slot >> page_shift, kv_head, fp16_slot);
#endif
    if (!is_v) {
#if HAS_FP16_PAGES
        FOR_EACH_PIECE(i, first_vector, 16, PADDED_K) {
            fp16_k_quantize(fp16_rows.k, first_vector + i, x + i);
        }
#endif
#if !k_CENTRED
        FOR_EACH_PIECE(i, first_vector, k_QUANTIZE_SIZE, PADDED_K) {
            k_quantize(rows.k, 16 * first_vector / k_QUANTIZE_SIZE + i, x + i * k_QUANTIZE_SIZE / 16);
        }
#endif
        return;
    }

    load_rotated(x, v + token * v_stride + kv_head * HEAD_V, HEAD_V, 0, first_vector, ROTATION_V);
#if HAS_FP16_PAGES
    FOR_EACH_PIECE(i, first_vector, 16, PADDED_V) {
        fp16_v_quantize(fp16_rows.v, first_vector + i, x + i);
    }
#endif
#if !v_CENTRED
    FOR_EACH_PIECE(i, first_vector, v_QUANTIZE_SIZE, PADDED_V) {
        v_quantize(rows.v, 16 * first_vector / v_QUANTIZE_SIZE + i, x + i * v_QUANTIZE_SIZE / 16);
    }
#endif
}
