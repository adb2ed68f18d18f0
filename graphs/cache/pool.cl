// Where K and V lie. A page holds, for each head, the K rows of its tokens and then their V rows, as GGUF blocks.
#define POOL_PARAMETERS global uchar *first_slab, global const ulong *slabs, int slab_shift, int page_shift, int n_kv_heads
typedef struct { global uchar *first_slab; global const ulong *slabs; int slab_shift, page_shift, n_kv_heads; } Pool;
#define THE_POOL ((Pool){first_slab, slabs, slab_shift, page_shift, n_kv_heads})

typedef struct { global uchar *k, *v; } KeyRows;

// The rows of the token at `position`, which lies in `page`. The rest of that page's tokens follow them.
INLINE KeyRows rows_in_page(Pool pool, int page, int head, int position) {
    int slab = page >> pool.slab_shift, offset = position & ((1 << pool.page_shift) - 1);
    uint index = (page - (slab << pool.slab_shift)) * pool.n_kv_heads + head;
    global uchar *start = slab ? (global uchar *)pool.slabs[slab] : pool.first_slab;
    start += (size_t)index * (uint)((K_ROW_BYTES + V_ROW_BYTES) << pool.page_shift);
    return (KeyRows){start + offset * K_ROW_BYTES, start + (K_ROW_BYTES << pool.page_shift) + offset * V_ROW_BYTES};
}

// `pages` is a sequence's page table, indexed from absolute position 0, whatever was evicted.
INLINE KeyRows rows_at(Pool pool, global const int *pages, int head, int position) {
    return rows_in_page(pool, pages[position >> pool.page_shift], head, position);
}
