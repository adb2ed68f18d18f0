// Multiplies the centres of a centred cache type (kv4, kv3, kv2) for split_xmx.cl with SPARSE. They are FP16, so XMX
// takes them as it takes the keys and values of an f16 cache. sparse_tiles.cl says which slots share a centre.

#if k_CENTRED
// A cluster of TILES lanes writes one row of Q in FP16. With this `scale`, its products are in the unit of K's.
INLINE void load_centre_query(global const float *query, float scale, int row, local SlotMemory *memory) {
    NO_UNROLL
    for (int trip_first = 0; trip_first < PADDED_K; trip_first += 4 * TILES) {
        const int first = trip_first + 4 * (LANE % TILES);
        if (first < PADDED_K) {
            local half *operand_row = (local half *)memory->centre_q[row / 8][first / 16][row % 8];
            vstore_half4(vload4(0, query + first) * scale, first % 16 / 4, operand_row);
        }
    }
}
#endif

// Step 1, for the LANES centres from number `first` of the block on.
INLINE void score_centres(KeyBlock block, int first, int zero) {
    const int number = first + LANE + zero;
    const int key = key_of_slot(block.chosen, block.start + SLOTS_PER_CENTRE * number);
    const int key_in_page = are_hidden(block.chosen, key, SLOTS_PER_CENTRE) ? block.chosen.stand_in : key;
    const KeyRows rows = rows_at(block.pool, block.pages, block.kv_head, key_in_page);
#if v_CENTRED
    block.addresses->centres[number] = (ulong)rows.v_centring.centre;
#endif
#if k_CENTRED
    float8 products[CENTRE_Q_TILES] = {0};
    NO_UNROLL
    for (int operand = PADDED_K > 64 ? zero : 0; operand < PADDED_K / 16; operand += 4) {
        REPEAT(i, 4, {
            if (PADDED_K % 64 == 0 || operand + i < PADDED_K / 16) {
                const int8 centre = vload8(i, (global const int *)rows.k_centring.centre + 8 * (uint)operand);
                REPEAT(n, CENTRE_Q_TILES, {
                    const xmx_a_t q = load_local_a(block.memory->centre_q[n][operand + i][0]);
                    products[n] = matrix_mad(q, centre, products[n]);
                });
            }
        });
    }
    REPEAT(row, GROUP_ROWS, block.memory->centre_products[row][number] = products[row / 8][row % 8]);
#endif
}

#if v_CENTRED
// Returns the two channels that rows 2 * pair and 2 * pair + 1 of A operand number `operand` have, of 32 `halves`.
INLINE uint pair_of_channels(uint16 halves, const int operand, const int pair) {
    const int low = channel_in_operand(operand, 2 * pair);
    const int high = channel_in_operand(operand, 2 * pair + 1);
    return as_uint((ushort2)(as_ushort2(halves[low / 2])[low % 2], as_ushort2(halves[high / 2])[high % 2]));
}

// Step 3: adds sub-block `index` of the 16 centres from number 16 * tile on, for this lane's `row`.
INLINE void add_centres(KeyBlock block, int tile, int index, int row, float8 *sums) {
    uint16 halves[KEYS_PER_LANE];
    UNROLL
    for (int i = 0; i < KEYS_PER_LANE; i++) {
        halves[i] = vload16(index, (global const uint *)block.addresses->centres[16 * tile + KEYS_PER_LANE * LANE + i]);
    }
    const int8 weights = vload8(tile, (local const int *)block.memory->centre_weights[row]);
    UNROLL
    for (int operand = 0; operand < 4; operand++) {
        pairs_t rows[4];
        UNROLL
        for (int i = 0; i < 4; i++) {
            rows[i] = split_words(pair_of_channels(halves[0], operand, i),
                                  pair_of_channels(halves[KEYS_PER_LANE - 1], operand, i));
        }
        sums[operand] = matrix_mad(join_rows(rows), weights, sums[operand]);
    }
}
#endif
