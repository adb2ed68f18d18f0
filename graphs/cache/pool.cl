// Where K and V lie. A page holds, for each head, the K of its tokens and then their V. Each is rows of blocks, which
// in a centred type are followed by a step for each row and a centre for each channel, in FP16.
// A LATENT's V is the start of its K.
#define POOL_PARAMETERS global uchar *first_slab, global const ulong *slabs, int slab_shift, int page_shift, int n_kv_heads
typedef struct { global uchar *first_slab; global const ulong *slabs; int slab_shift, page_shift, n_kv_heads; } Pool;
#define THE_POOL ((Pool){first_slab, slabs, slab_shift, page_shift, n_kv_heads})

typedef struct { global half *step, *centre; } Centring;
typedef struct { global uchar *k, *v; Centring k_centring, v_centring; } KeyRows;

INLINE Centring frame_of(global uchar *side, const int row_bytes, int offset) {
    global half *steps = (global half *)(side + CENTRED_PAGE_SIZE * row_bytes);
    return (Centring){steps + offset, steps + CENTRED_PAGE_SIZE};
}

// The rows of the token at `position`, which lies in `page`. The rest of that page's tokens follow them.
INLINE KeyRows rows_in_page(Pool pool, int page, int head, int position) {
    int slab = page >> pool.slab_shift, offset = position & ((1 << pool.page_shift) - 1);
    uint index = (page - (slab << pool.slab_shift)) * pool.n_kv_heads + head;
    global uchar *k = slab ? (global uchar *)pool.slabs[slab] : pool.first_slab;
    k += (size_t)index * (uint)((K_TOKEN_BYTES + V_TOKEN_BYTES) << pool.page_shift);
    global uchar *v = LATENT ? k : k + (K_TOKEN_BYTES << pool.page_shift);
    return (KeyRows){k + offset * K_ROW_BYTES, v + offset * V_ROW_BYTES, frame_of(k, K_ROW_BYTES, offset), frame_of(v, V_ROW_BYTES, offset)};
}

// `pages` is a sequence's page table, indexed from absolute position 0, whatever was evicted.
INLINE KeyRows rows_at(Pool pool, global const int *pages, int head, int position) {
    return rows_in_page(pool, pages[position >> pool.page_shift], head, position);
}

// How much of the centre the rows with these steps take.
INLINE float centre_weight(float step) { return as_int(step) < 0 ? 0.0f : 1.0f; }
INLINE float16 centre_weights(float16 steps) { return as_int16(steps) < 0 ? (float16)0 : (float16)1; }

INLINE float16 framed(float16 levels, Centring frame, uint index) {
    const float step = vload_half(0, frame.step);
    return fma(levels, (float16)step, vload_half16(index, frame.centre) * centre_weight(step));
}

// Values 16 * index onwards.
INLINE float16 read_k(KeyRows rows, uint index) { return k_CENTRED ? framed(k_dequantize16(rows.k, index), rows.k_centring, index) : k_dequantize16(rows.k, index); }
INLINE float16 read_v(KeyRows rows, uint index) { return v_CENTRED ? framed(v_dequantize16(rows.v, index), rows.v_centring, index) : v_dequantize16(rows.v, index); }
