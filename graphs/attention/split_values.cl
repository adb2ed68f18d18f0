// Step 3 of split_xmx.cl: the weights times V. A sub-group has one sub-block of 32 channels, and takes a tile of 16
// keys at a time. The channels are the rows of four A operands, in whatever order they unpack most cheaply. The weights
// are the B operand, so each lane sums one row of attention.
//
// A code becomes FP16 with no conversion: where it lies in the mantissa of a power of two at which its lowest bit is
// worth 1, the half is that power plus the code.
//
// Constants from Python:
//   V_SHARES            this many sub-groups have the same sub-block, and share out the tiles
//   V_TILES_AT_ONCE     the number of neighbouring tiles that a sub-group loads together, which divides a centred page
//   v_tile_SUB_BLOCKS   the number of sub-blocks in a row of V
//   v_TWICE_ZERO_POINT  twice the code that stands for 0 in V, or 0 if the format has no such fixed point

#define V_IS_FLOAT (!v_CODE_BITS)
#define V_HAS_NIBBLES (v_CODE_BITS && (v_CODE_BITS <= 4 || v_IQ4))
#define V_HAS_OFFSETS (V_HAS_SCALES && !v_SIGNED_CODES && !v_TWICE_ZERO_POINT)
#define IN_BOTH_HALVES 0x10001u

// Returns the channel in `row` of A operand number `operand`. Rows 2n and 2n + 1 come from one pairs_t.
INLINE int channel_in_operand(int operand, int row) {
    const int pair = row / 2;
    const int word_half = row % 2;
    if (V_HAS_NIBBLES) {
        return 16 * (pair % 2) + 4 * operand + 2 * word_half + pair / 2;
    }
    return V_IS_FLOAT ? 8 * operand + row : 8 * operand + 4 * (pair / 2) + 2 * word_half + pair % 2;
}

#if V_IS_FLOAT
// One key's sub-block is an address. The last of a row may have only 16 values, which then stand for the others too.
typedef struct {
    global const uint *words;
    bool is_short;
} ValueBlock;

INLINE ValueBlock load_value_block(global uchar *rows, int key, int index, const int tiles_on) {
    const bool is_short = PADDED_V % 32 && index == v_tile_SUB_BLOCKS - 1;
    return (ValueBlock){(global const uint *)(rows + (uint)((key + 16 * tiles_on) * V_ROW_BYTES + 64 * index)),
                        is_short};
}

// Makes the rows of A operand number `operand` from this lane's first and last key.
INLINE void unpack_rows(const ValueBlock *first, const ValueBlock *last, int operand, pairs_t *rows) {
    const int place = operand >= 2 && first->is_short ? operand - 2 : operand;
    const uint4 first_words = vload4(place, first->words);
    const uint4 last_words = vload4(place, last->words);
    UNROLL
    for (int i = 0; i < 4; i++) {
        rows[i] = split_words(first_words[i], last_words[i]);
    }
}
#else
typedef v_tile_RegisterBlock ValueBlock;

// Loads sub-block `index` of `key`, from the tile that lies `tiles_on` tiles after `rows`.
INLINE ValueBlock load_value_block(global uchar *rows, int key, int index, const int tiles_on) {
    const uint in_row = index * v_BLOCK_BYTES;
    return v_tile_gather_block(rows, key * V_ROW_BYTES + (in_row & ~3u), 16 * tiles_on * V_ROW_BYTES + (in_row & 3));
}

#if v_IQ4
// Returns the levels that the indices from bit `from` of each half pick, in FP16.
INLINE pairs_t codes_to_levels(pairs_t indices, const int from) {
#if LANES == 16
    const pairs_t biased = v_tile_iq4_cubic(v_tile_iq4_arguments(indices >> from % 8, from / 8));
#else
    const pairs_t biased = {v_tile_iq4_cubic(v_tile_iq4_arguments(indices.x >> from % 8, from / 8)),
                            v_tile_iq4_cubic(v_tile_iq4_arguments(indices.y >> from % 8, from / 8))};
#endif
    return pairs_add(biased, -1152);
}
#else
// Returns the codes that start at bit `from` of each half, less their zero point, in FP16.
INLINE pairs_t codes_to_levels(pairs_t codes, const int from) {
    // The power plus a zero point that lies between two codes needs a bit below the code.
    const int to = v_TWICE_ZERO_POINT % 2 && v_CODE_BITS == 4 ? 4 : from % 8;
    const pairs_t moved = from >= to ? codes >> max(from - to, 0) : codes << max(to - from, 0);
    const uint code_bits = ((1u << v_CODE_BITS) - 1) << to;
    const float power = 1024 >> to;
    // Flipping the top bit of a signed code adds 128.
    const float zero_point = v_SIGNED_CODES ? 128 : 0.5f * v_TWICE_ZERO_POINT;
    const uint flipped_bits = twice_half(power + (v_SIGNED_CODES ? 128 : 0));
    const pairs_t biased = (moved & code_bits * IN_BOTH_HALVES) ^ flipped_bits;
    return pairs_add(biased, -power - zero_point);
}
#endif

INLINE void unpack_rows(const ValueBlock *first, const ValueBlock *last, int operand, pairs_t *rows) {
#if V_HAS_NIBBLES
    const pairs_t codes = split_words(v_tile_packed_codes(first, operand), v_tile_packed_codes(last, operand));
    UNROLL
    for (int i = 0; i < 4; i++) {
        rows[i] = codes_to_levels(codes, 4 * i + (v_CODE_BITS == 3 ? 1 : 0));
    }
#else
    UNROLL
    for (int i = 0; i < 2; i++) {
        const int word = 2 * operand + i;
        const pairs_t codes = split_words(v_tile_codes(first, 0, word), v_tile_codes(last, 0, word));
        rows[2 * i] = codes_to_levels(codes, 0);
        rows[2 * i + 1] = codes_to_levels(codes, 8);
    }
#endif
}
#endif

// Adds one tile. `v` has this lane's keys, from slot `first_slot` of the block on, and `weights` the 16 weights of
// this lane's row. A type with a scale in each block is multiplied by `factor`, to fit FP16.
INLINE void add_tile(const ValueBlock *v, KeyBlock block, int first_slot, float factor, const int8 *weights,
                     float8 *sums) {
    const ValueBlock *last = v + KEYS_PER_LANE - 1;
    // A slot with no key has the weight 0, which would not hide an infinity or a NaN in it.
    const bool has_first = holds_key(block, first_slot);
    const bool has_last = holds_key(block, first_slot + KEYS_PER_LANE - 1);
#if V_IS_FLOAT && !SPARSE
    const pairs_t kept_bits = split_words(has_first ? UINT_MAX : 0, has_last ? UINT_MAX : 0);
#elif V_HAS_SCALES
    const pairs_t scales = rows_of_numbers(has_first ? v_tile_scale(v, 0, 0) * factor : 0,
                                           has_last ? v_tile_scale(last, 0, 0) * factor : 0);
#endif
#if V_HAS_OFFSETS
    const pairs_t offsets =
        rows_of_numbers(has_first ? v_tile_bias(v, 0, 0) * factor : 0, has_last ? v_tile_bias(last, 0, 0) * factor : 0);
#endif
    UNROLL
    for (int operand = 0; operand < 4; operand++) {
        pairs_t rows[4];
        unpack_rows(v, last, operand, rows);
        UNROLL
        for (int i = 0; i < 4; i++) {
#if V_IS_FLOAT && !SPARSE
            rows[i] &= kept_bits;
#elif V_HAS_OFFSETS
            rows[i] = pairs_fma(rows[i], scales, offsets);
#elif V_HAS_SCALES
            rows[i] = pairs_mul(rows[i], scales);
#endif
        }
        const xmx_a_t a = join_rows(rows);
#if V_IS_BF16
        sums[operand] = bf16_matrix_mad(a, weights[0], bf16_matrix_mad(a, weights[1], sums[operand]));
#else
        sums[operand] = matrix_mad(a, weights[0], sums[operand]);
#endif
    }
}

// Adds `weight` times the 32 channels of a page's centre.
INLINE void add_centre(global const half *centre, float weight, float8 *sums) {
    float channels[32 / LANES];
    UNROLL
    for (int i = 0; i < 32 / LANES; i++) {
        channels[i] = read_halves(centre + LANES * i);
    }
    UNROLL
    for (int i = 0; i < 32; i++) {
        const int channel = channel_in_operand(i / 8, i % 8);
        const float value = sub_group_broadcast(channels[channel / LANES], channel % LANES);
        sums[i / 8][i % 8] = fma(value, weight, sums[i / 8][i % 8]);
    }
}

// Adds sub-block `index` of the V_TILES_AT_ONCE tiles from `first_tile` on, for this lane's `row`.
INLINE void add_tiles(KeyBlock block, int first_tile, int index, float factor, local const Weights *weights, int row,
                      float8 *sums) {
    ValueBlock v[V_TILES_AT_ONCE][KEYS_PER_LANE];
    UNROLL
    for (int n = 0; n < V_TILES_AT_ONCE; n++) {
#if SPARSE
        UNROLL
        for (int i = 0; i < KEYS_PER_LANE; i++) {
            const ValueRow found = value_row(block, 16 * (first_tile + n) + KEYS_PER_LANE * LANE + i);
            v[n][i] = load_value_block(found.rows, found.key, index, 0);
        }
#else
        // The tiles of a centred page follow one another.
        const KeyRows rows = rows_of_tile(block, first_tile + (v_CENTRED ? 0 : n));
        UNROLL
        for (int i = 0; i < KEYS_PER_LANE; i++) {
            v[n][i] = load_value_block(rows.v, KEYS_PER_LANE * LANE + i, index, v_CENTRED ? n : 0);
        }
#endif
    }
    UNROLL
    for (int n = 0; n < V_TILES_AT_ONCE; n++) {
        const int tile = first_tile + n;
        int8 parts[WEIGHT_PARTS];
        REPEAT(i, WEIGHT_PARTS, parts[i] = vload8(tile, (local const int *)weights->of_keys[i][row]));
        add_tile(v[n], block, 16 * tile + KEYS_PER_LANE * LANE, factor, parts, sums);
    }
#if v_CENTRED && !SPARSE
    local const float *of_centres = weights->of_centres[row] + first_tile;
    float of_centre = of_centres[0];
    UNROLL
    for (int n = 1; n < V_TILES_AT_ONCE; n++) {
        of_centre += of_centres[n];
    }
    add_centre(rows_of_tile(block, first_tile).v_centring.centre + 32 * index, of_centre, sums);
#endif
}

#if V_HAS_SCALES
// Returns a number that no value of `key` in the tile at `rows` exceeds. Reading the scales for it also starts to bring
// the row into the GPU's caches.
INLINE float v_bound(global uchar *rows, int key) {
    float max_scale = 0;
    float max_offset = 0;
    UNROLL
    for (int i = 0; i < v_tile_SUB_BLOCKS; i++) {
        const ValueBlock block = v_tile_gather_block(rows, key * V_ROW_BYTES, i * v_BLOCK_BYTES);
        max_scale = fmax(max_scale, fabs(v_tile_scale(&block, 0, 0)));
#if V_HAS_OFFSETS
        max_offset = fmax(max_offset, fabs(v_tile_bias(&block, 0, 0)));
#endif
    }
    return fma(max_scale, 1 << v_CODE_BITS, max_offset);
}
#endif

// Writes a lane's sums for sub-block `index` of a `row`, in the order of their channels.
INLINE void store_sums(const float8 *sums, float factor, int index, local float *row) {
    local float *channels = row + 32 * index;
    float ordered[32];
    UNROLL
    for (int i = 0; i < 32; i++) {
        ordered[channel_in_operand(i / 8, i % 8)] = sums[i / 8][i % 8] * factor;
    }
#if v_tile_ROTATES_CODES
    UNROLL
    for (int i = 0; i < 32; i += 2) {
        const int channel = v_tile_rotate_place(i, v_tile_code_rotation(index));
        *(local float2 *)(channels + channel) = (float2)(ordered[i], ordered[i + 1]);
    }
#else
    UNROLL
    for (int i = 0; i < 32; i += 4) {
        *(local float4 *)(channels + i) = (float4)(ordered[i], ordered[i + 1], ordered[i + 2], ordered[i + 3]);
    }
#endif
}
