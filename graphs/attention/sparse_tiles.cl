// How split_xmx.cl finds its keys with SPARSE. Where that kernel speaks of a key's number, it then means a slot of
// sparse_slots.cl, and the 16 keys of a tile may lie in as many pages.
//
// In step 1, each lane looks up its own slot, and leaves the address of V in local memory for step 3. It gives a hidden
// slot the product minus infinity, so the later steps need no mask of their own.
//
// A centred cache type (kv4, kv3, kv2) has a centre for each page. Here the centres are multiplied on XMX, as if they
// were a second, FP16 cache with one key for every SLOTS_PER_CENTRE slots. sparse_centres.cl does that.
//
// Constants from Python:
//   SLOTS_PER_CENTRE   4 if that divides the size of a chosen block, so that as many slots share a page, or else 1

// Step 1 fills this many slots at a time, which is as many as step 3 reads.
#define BLOCK_ALIGNMENT (IS_CENTRED ? 64 : 16 * V_TILES_AT_ONCE)
#define N_CENTRES (BLOCK_N / SLOTS_PER_CENTRE)
// An A operand has Q for eight rows.
#define CENTRE_Q_TILES ((GROUP_ROWS + 7) / 8)
// Loads need a start that is aligned to words. Where rows are not, they start from the even row before.
#define ODD_ROW_BIT (K_ROW_BYTES % 4 || V_ROW_BYTES % 4)

// Where step 3 finds V.
typedef struct {
    ulong rows[BLOCK_N];  // The lowest bit says that the slot has the row after this one.
#if v_CENTRED
    ulong centres[N_CENTRES];
#endif
} ValueAddresses;

// What a row group keeps in local memory for its slots. The paddings spread the rows over its banks.
typedef struct {
    // One sub-group may start step 1 while another is still in step 3, so the blocks take these in turn.
    ValueAddresses addresses[2];
#if k_CENTRED
    ushort centre_q[CENTRE_Q_TILES][PADDED_K / 16][8][16] ALIGNED;
    float centre_products[GROUP_ROWS][N_CENTRES + 4] ALIGNED;
#endif
#if v_CENTRED
    ushort centre_weights[GROUP_ROWS][N_CENTRES + 8] ALIGNED;
#endif
} SlotMemory;

typedef struct {
    Pool pool;
    global const int *pages;
    int kv_head;
    int start;  // The block's first slot.
    ChosenKeys chosen;
    local SlotMemory *memory;
    local ValueAddresses *addresses;
} KeyBlock;

INLINE KeyBlock find_slot_block(Pool pool, global const int *pages, int kv_head, int start, ChosenKeys chosen,
                                local SlotMemory *memory) {
    if (IS_CENTRED) {
        pool.page_shift = 31 - clz(CENTRED_PAGE_SIZE);  // This lets the compiler fold the offsets in a page.
    }
    return (KeyBlock){pool, pages, kv_head, start, chosen, memory, memory->addresses + (uint)start / BLOCK_N % 2};
}

// Every slot has a real key, if only the stand-in.
INLINE bool holds_key(KeyBlock block, int slot) {
    return true;
}

// Returns the key whose bias a slot gets.
INLINE int biased_key(KeyBlock block, int slot) {
    return key_to_read(block.chosen, slot);
}

// Finds this lane's key among the LANES from slot `first` of the block on.
INLINE LaneKey find_lane_key(KeyBlock block, int first, int zero) {
    const int slot = first + LANE + zero;
    const int chosen_key = key_of_slot(block.chosen, block.start + slot);
    LaneKey found;
    found.is_hidden = are_hidden(block.chosen, chosen_key, 1);
    const int key = found.is_hidden ? block.chosen.stand_in : chosen_key;
    found.key = key & ODD_ROW_BIT;
    found.rows = rows_at(block.pool, block.pages, block.kv_head, key - found.key);
    found.k_step = k_CENTRED ? vload_half(found.key, found.rows.k_centring.step) : 0;
    found.v_step = v_CENTRED ? vload_half(found.key, found.rows.v_centring.step) : 0;
    block.addresses->rows[slot] = (ulong)found.rows.v | found.key;
    return found;
}

// A slot's V is row number `key` from `rows` on.
typedef struct {
    global uchar *rows;
    int key;
} ValueRow;

INLINE ValueRow value_row(KeyBlock block, int slot) {
    const ulong address = block.addresses->rows[slot];
    return (ValueRow){(global uchar *)(address & ~(ulong)ODD_ROW_BIT), address & ODD_ROW_BIT};
}

#if k_CENTRED
// Returns a row of Q times the centre of each slot in a tile.
INLINE float16 times_centres(KeyBlock block, int row, int tile) {
    local const float *products = block.memory->centre_products[row];
    return SLOTS_PER_CENTRE == 1 ? vload16(tile, products) : vload4(tile, products).xxxxyyyyzzzzwwww;
}
#endif

#if v_CENTRED
// Sums a row's weights over the slots of a tile that share a centre, but for those whose V goes without it.
INLINE void weigh_centres(KeyBlock block, int row, int tile, float16 weights, float16 has_centre) {
    local half *sums = (local half *)block.memory->centre_weights[row];
    if (SLOTS_PER_CENTRE == 1) {
        vstore8(to_halves(weights * has_centre), tile, (local int *)sums);
    } else {
        float4 four_sums = 0;
        REPEAT(i, 16, four_sums[i / 4] = fma(weights[i], has_centre[i], four_sums[i / 4]));
        vstore2(to_halves(four_sums.xyzwxyzwxyzwxyzw).s01, tile, (local int *)sums);
    }
}
#endif
