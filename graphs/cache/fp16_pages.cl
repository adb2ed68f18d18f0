// Between a page and its exact twin. Sealing quantizes the twin's rows of a centred type into the page, in two steps,
// and opening fills the twin from the page. A job with no rows is a spare one.
typedef struct { int page, twin, n_rows; } PagePair;
#define JOB_PARAMETERS global const uchar *jobs, global uchar *twin_slab, global const ulong *twin_slabs, int twin_slab_shift
#define PIECES_K (PADDED_K / 16)
#define PIECES (PIECES_K + (LATENT ? 0 : PADDED_V / 16))
#define FIND_ROWS(number, row)                                                       \
    const PagePair job = ((global const PagePair *)jobs)[(number) / n_kv_heads];               \
    if ((row) >= job.n_rows) return;                                                 \
    const KeyRows rows = rows_in_page(THE_POOL, job.page, (number) % n_kv_heads, row); \
    const twin_KeyRows twin = twin_rows_in_page((twin_Pool){twin_slab, twin_slabs, twin_slab_shift, page_shift, n_kv_heads}, job.twin, (number) % n_kv_heads, row)

INLINE void find_centre(global const uchar *rows, const int n_pieces, int n_rows, int piece, Centring frame) {
    float16 sum = 0;
    NO_UNROLL for (int row = 0; row < n_rows; row++) sum += vload_half16(row * n_pieces + piece, (global const half *)rows);
    vstore_half16_rte(sum / (float)n_rows, piece, frame.centre);
}

// A task is 16 channels of one head's K or V.
TASK void find_centres(int task, POOL_PARAMETERS, JOB_PARAMETERS) {
    FIND_ROWS(task / PIECES, 0);
    const int piece = task % PIECES;
    if (k_CENTRED && piece < PIECES_K) find_centre(twin.k, PIECES_K, job.n_rows, piece, rows.k_centring);
    if (v_CENTRED && piece >= PIECES_K) find_centre(twin.v, PIECES - PIECES_K, job.n_rows, piece - PIECES_K, rows.v_centring);
}

// A task is one row of K and of V.
TASK void quantize_rows(int task, POOL_PARAMETERS, JOB_PARAMETERS) {
    FIND_ROWS(task / CENTRED_PAGE_SIZE, task % CENTRED_PAGE_SIZE);
#if k_CENTRED
    vstore_half_rte(k_write_centred(rows.k, (global const half *)twin.k, rows.k_centring.centre, PADDED_K), 0, rows.k_centring.step);
#endif
#if v_CENTRED && !LATENT
    vstore_half_rte(v_write_centred(rows.v, (global const half *)twin.v, rows.v_centring.centre, PADDED_V), 0, rows.v_centring.step);
#endif
}

// A task is 16 values of a row.
TASK void dequantize_rows(int task, POOL_PARAMETERS, JOB_PARAMETERS) {
    FIND_ROWS(task / PIECES >> page_shift, task / PIECES & (1 << page_shift) - 1);
    const int piece = task % PIECES;
    const float16 values = piece < PIECES_K ? read_k(rows, piece) : read_v(rows, piece - PIECES_K);
    if (piece < PIECES_K) twin_k_quantize(twin.k, piece, &values);
    else twin_v_quantize(twin.v, piece - PIECES_K, &values);
}
