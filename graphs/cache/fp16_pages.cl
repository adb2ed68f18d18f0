// The kernels that convert between a quantized page of the KV cache and its FP16 page. A page has an FP16 page while
// it holds some sequence's first or last positions (its exact ends), which queries see unquantized.
//
// The centred types (kv4, kv3, kv2) store a value as `level * step + centre`, where a row has one step, and a channel's
// centre is its mean over the page. So new rows wait in the FP16 page, and two kernels quantize the whole page later:
// find_centres and then quantize_rows. dequantize_rows goes the other way, for any type.
//
// Each kernel works on a list of page pairs, and its tasks are ordered [pair][KV head][the task's part of that head].
//
// Constants from Python:
//   PADDED_K, PADDED_V    the head sizes, rounded up to 16
//   LATENT                1 for latent attention (MLA), where V is the start of K and takes no room
//   CENTRED_PAGE_SIZE     the number of tokens in a page of a centred type
//   k_CENTRED, v_CENTRED  1 if K or V has a centred type
// pool.cl comes before this file twice: as it is for the quantized pages, and with fp16_ before each of its names.

// PagePair in pages.py has the same fields.
typedef struct {
    int page;
    int fp16_page;
    int n_rows;  // An unused entry of the list has 0.
} PagePair;

#define PAIR_PARAMETERS \
    global const uchar *pairs, global uchar *fp16_slab, global const ulong *fp16_slabs, int fp16_slab_shift

// A vector is 16 channels. Those of V are numbered after those of K.
#define VECTORS_K (PADDED_K / 16)
#define VECTORS_V (LATENT ? 0 : PADDED_V / 16)
#define VECTORS_KV (VECTORS_K + VECTORS_V)

// This is the same row of one head in both pages of a pair.
typedef struct {
    KeyRows quantized;
    fp16_KeyRows fp16;
    int n_rows;  // The pair has this many rows. The pointers are of no use for a row past those.
} PairRows;

// `pair_head` is `pair * n_kv_heads + head`.
INLINE PairRows find_pair_rows(Pool pool, PAIR_PARAMETERS, int pair_head, int row) {
    const PagePair pair = ((global const PagePair *)pairs)[pair_head / pool.n_kv_heads];
    const int head = pair_head % pool.n_kv_heads;
    const fp16_Pool fp16_pool = {fp16_slab, fp16_slabs, fp16_slab_shift, pool.page_shift, pool.n_kv_heads};
    return (PairRows){rows_in_page(pool, pair.page, head, row), fp16_rows_in_page(fp16_pool, pair.fp16_page, head, row),
                      pair.n_rows};
}

// Stores the mean of one vector of channels over `n_rows` FP16 rows, which have `n_vectors` each.
INLINE void store_centre(global const uchar *fp16_rows, const int n_vectors, int n_rows, int vector,
                         Centring centring) {
    float16 sum = 0;
    NO_UNROLL
    for (int row = 0; row < n_rows; row++) {
        sum += vload_half16(row * n_vectors + vector, (global const half *)fp16_rows);
    }
    vstore_half16_rte(sum / (float)n_rows, vector, centring.centre);
}

// A task is 16 channels of one head's K or V.
TASK void find_centres(int task, POOL_PARAMETERS, PAIR_PARAMETERS) {
    const PairRows rows = find_pair_rows(THE_POOL, pairs, fp16_slab, fp16_slabs, fp16_slab_shift, task / VECTORS_KV, 0);
    if (rows.n_rows <= 0) {
        return;
    }
    const int vector = task % VECTORS_KV;
    if (k_CENTRED && vector < VECTORS_K) {
        store_centre(rows.fp16.k, VECTORS_K, rows.n_rows, vector, rows.quantized.k_centring);
    }
    if (v_CENTRED && vector >= VECTORS_K) {
        store_centre(rows.fp16.v, VECTORS_V, rows.n_rows, vector - VECTORS_K, rows.quantized.v_centring);
    }
}

// A task is one row of K and of V. A side that is not centred was quantized already, when it was stored.
TASK void quantize_rows(int task, POOL_PARAMETERS, PAIR_PARAMETERS) {
    const int pair_head = task / CENTRED_PAGE_SIZE;
    const int row = task % CENTRED_PAGE_SIZE;
    const PairRows rows = find_pair_rows(THE_POOL, pairs, fp16_slab, fp16_slabs, fp16_slab_shift, pair_head, row);
    if (row >= rows.n_rows) {
        return;
    }
    const KeyRows out = rows.quantized;
#if k_CENTRED
    const float k_step = k_quantize_centred(out.k, (global const half *)rows.fp16.k, out.k_centring.centre, PADDED_K);
    vstore_half_rte(k_step, 0, out.k_centring.step);
#endif
#if v_CENTRED && !LATENT
    const float v_step = v_quantize_centred(out.v, (global const half *)rows.fp16.v, out.v_centring.centre, PADDED_V);
    vstore_half_rte(v_step, 0, out.v_centring.step);
#endif
}

// A task is 16 values of a row of K or V.
TASK void dequantize_rows(int task, POOL_PARAMETERS, PAIR_PARAMETERS) {
    const int pair_head = (task / VECTORS_KV) >> page_shift;
    const int row = (task / VECTORS_KV) & ((1 << page_shift) - 1);
    const PairRows rows = find_pair_rows(THE_POOL, pairs, fp16_slab, fp16_slabs, fp16_slab_shift, pair_head, row);
    if (row >= rows.n_rows) {
        return;
    }
    const int vector = task % VECTORS_KV;
    const bool is_k = vector < VECTORS_K;
    const float16 values = is_k ? read_k(rows.quantized, vector) : read_v(rows.quantized, vector - VECTORS_K);
    if (is_k) {
        fp16_k_quantize(rows.fp16.k, vector, &values);
    } else {
        fp16_v_quantize(rows.fp16.v, vector - VECTORS_K, &values);
    }
}
