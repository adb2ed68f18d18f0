// Step 1 of split_xmx.cl: Q times K. A lane reads one key, a sub-block of 32 channels at a time, as its column of
// XMX's B operand. The A operand is four rows of Q, each in a high and a low part.
//
// Quantized codes are multiplied as bytes, and the parts are the two bytes of a 16-bit integer. Against an FP16 or a
// BF16 K, they are two numbers of that type whose sum is Q.
//
// `zero` is a 0 that Intel's compiler cannot see through, which stops it from hoisting so much that registers spill.
//
// Constants from Python:
//   K_IS_HALF           whether K is FP16
//   SUB_BLOCKS_AT_ONCE  this even number of K's sub-blocks are loaded together, so that their latencies overlap
//   PADDED_K            the head size of K, rounded up to 16
//   k_tile_SUB_BLOCKS   the number of sub-blocks in a row of K
//   k_TWICE_ZERO_POINT  twice the code that stands for 0 in K, or 0 if the format has no such fixed point

#define K_IS_FLOAT (!k_CODE_BITS)
// A row group has this many A operands for the same channels, each of four rows.
#define Q_TILES (GROUP_ROWS / 4)
// A row of an A operand is 32 bytes: 16 halves, or one byte each of 32 integers.
#define Q_OPERANDS (K_IS_FLOAT ? PADDED_K / 16 : k_tile_SUB_BLOCKS)
#define K_HAS_OFFSETS (!K_IS_FLOAT && !k_SIGNED_CODES && !k_TWICE_ZERO_POINT)
#define HIGH_PART 0
#define LOW_PART 1
// This is the largest integer that a signed high byte and a signed low byte can hold. A centred type sums a whole key
// in 32 bits, for which the largest heads need half of that.
#define Q_MAX (k_CENTRED && PADDED_K > 512 ? 32639 / 2 : 32639)
// Codes with a fixed zero point are multiplied at the tops of their bytes. Flipping the top bit then subtracts the zero
// point, so they need no offset. A zero point that lies between two codes also sets the bit below the code.
#define CODE_SHIFT (k_TWICE_ZERO_POINT ? 8 - k_CODE_BITS : 0)
#define FLIPPED_BITS (k_TWICE_ZERO_POINT ? (0x80 | k_TWICE_ZERO_POINT % 2 << CODE_SHIFT >> 1) * 0x01010101u : 0)

// Four rows of Q, as A operands.
typedef struct {
    ushort operands[Q_OPERANDS][2][4][16] ALIGNED;
    float sub_block_sums[k_tile_SUB_BLOCKS][4];  // These multiply the offsets of K's blocks.
} Queries;

// Returns the four channels from `first` on, or zeros past the row's end.
INLINE float4 four_channels(global const float *query, int first) {
    return first < PADDED_K ? vload4(0, query + first) : 0;
}

// Writes the four channels from `first` on, and returns their sum as it was rounded.
INLINE float write_channels(float4 values, int first, int row, local Queries *q) {
    const int operand_channels = K_IS_FLOAT ? 16 : 32;
    local ushort *high = q->operands[first / operand_channels][HIGH_PART][row];
    local ushort *low = q->operands[first / operand_channels][LOW_PART][row];
#if K_IS_FLOAT
    const int place = first % operand_channels / 4;
    if (K_IS_HALF) {
        vstore_half4(values, place, (local half *)high);
        vstore_half4(values - vload_half4(place, (local half *)high), place, (local half *)low);
    } else {
        const float4 high_values = as_float4(as_uint4(values) & BF16_BITS);
        vstore4(as_ushort8(high_values).odd, place, high);
        vstore4(as_ushort8(values - high_values).odd, place, low);
    }
    return 0;
#else
    const int4 integers = convert_int4_sat_rte(values);
    const char4 high_bytes = convert_char4((integers + 128) >> 8);
    const char4 low_bytes = convert_char4(integers);
#if k_tile_ROTATES_CODES
    // Each pair of channels goes to the place at which K's codes arrive.
    UNROLL
    for (int i = 0; i < 2; i++) {
        const int place = k_tile_rotate_place((first & 31) + 2 * i, -k_tile_code_rotation(first >> 5));
        high[place >> 1] = as_ushort2(high_bytes)[i];
        low[place >> 1] = as_ushort2(low_bytes)[i];
    }
#else
    ((local char4 *)high)[first % 32 / 4] = high_bytes;
    ((local char4 *)low)[first % 32 / 4] = low_bytes;
#endif
    return integers.x + integers.y + integers.z + integers.w;
#endif
}

// A cluster of TILES lanes writes one row of `q`, which is `query` times `scale`. Returns the power of two by which
// that row's products must be multiplied.
INLINE float load_query(global const float *query, float scale, int row, local Queries *q) {
    const int lane_first = 4 * (LANE % TILES);
    float4 absmax = 0;
    float4 nan_unless_finite = 0;
    UNROLL
    for (int first = 0; first < PADDED_K; first += 4 * TILES) {
        const float4 values = four_channels(query, first + lane_first);
        absmax = fmax(absmax, fabs(values));
        nan_unless_finite = fma(values, 0, nan_unless_finite);
    }
    const float peak = fabs(scale) * max_over_tiles(max8((float8)(absmax, absmax)));
    const int exponent = fp16_scale_exponent(peak * (0x1p14f / Q_MAX), -120, 120);
    NO_UNROLL
    for (int trip_first = 0; trip_first < PADDED_K; trip_first += 4 * TILES) {
        const int first = trip_first + lane_first;
        const float4 values = four_channels(query, first) * scale * power_of_two(exponent);
        const float sum = first < PADDED_K ? write_channels(values, first, row, q) : 0;
        if (K_HAS_OFFSETS) {
            const float sub_block_sum = cluster_sum(sum, 8);
            if (first % 32 == 0 && first < PADDED_K) {
                q->sub_block_sums[first / 32][row] = sub_block_sum;
            }
        }
    }
    // Integers have no NaN, so the factor carries one.
    return power_of_two(-exponent) + sum_over_tiles(dot(nan_unless_finite, (float4)1));
}

INLINE xmx_a_t q_operand(local const Queries *q, int operand) {
    return load_local_a(q->operands[operand][HIGH_PART][0]);
}

// The products of four rows with a lane's key. Only one of these is used, which depends on K's type.
typedef struct {
    float8 of_floats;  // A floating-point K has the products of the high parts, and then those of the low parts.
    int8 of_bytes;     // So has a centred type, whose one scale for the whole key lets it stay in integers.
    float4 scaled;     // The other types have a scale for each sub-block.
} Products;

// Joins a product of Q's high bytes with that of its low bytes.
INLINE int join_bytes(int high, int low) {
#if ON_GPU && LANES == 16
    // This is one instruction, of which the compiler would make two.
    int sum;
    __asm__("mad (M1, 16) %0(0,0)<1> %1(0,0)<1;1,0> 0x100:w %2(0,0)<1;1,0>" : "=rw"(sum) : "rw"(high), "rw"(low));
    return sum;
#else
    return 256 * high + low;
#endif
}

INLINE int4 join_parts(int8 parts) {
    int4 dots;
    REPEAT(row, 4, dots[row % 4] = join_bytes(parts.lo[row % 4], parts.hi[row % 4]));
    return dots;
}

// Adds the products with sub-block `first + i` of this lane's `key` in the tile at `rows`. `first` is even.
INLINE void add_sub_block(global uchar *rows, int key, int first, const int i, local const Queries *q, Products *sums) {
    const int index = first + i;
#if K_IS_FLOAT
    global const int *words = (global const int *)(rows + (uint)(key * K_ROW_BYTES + 64 * first) + 64 * i);
    REPEAT(part, 2, {
        const int operand = 2 * index + part;
        if (Q_OPERANDS % 2 == 0 || operand < Q_OPERANDS) {
            const int8 k = vload8(part, words);
            REPEAT(n, Q_TILES, {
                const xmx_a_t a = q_operand(q + n, operand);
                sums[n].of_floats =
                    K_IS_HALF ? matrix_mad(a, k, sums[n].of_floats) : bf16_matrix_mad(a, k, sums[n].of_floats);
            });
        }
    });
#else
    const k_tile_RegisterBlock block =
        k_tile_gather_block(rows, key * K_ROW_BYTES + first * k_BLOCK_BYTES, i * k_BLOCK_BYTES);
#if k_CENTRED
    uint4 packed;
    REPEAT(word, 4, packed[word % 4] = k_tile_packed_codes(&block, word % 4));
    const uint code_bits = (uchar)(0xff << CODE_SHIFT) * 0x01010101u;
    const int8 k = as_int8(((uint8)(packed << 4, packed) & code_bits) ^ FLIPPED_BITS);
    REPEAT(n, Q_TILES, sums[n].of_bytes = byte_matrix_mad(q_operand(q + n, index), k, sums[n].of_bytes));
#else
    uint8 bytes;
    REPEAT(word, 8, bytes[word % 8] = k_tile_codes(&block, 0, word % 8));
    const int8 k = as_int8(bytes << CODE_SHIFT ^ FLIPPED_BITS);
    const float scale = k_tile_scale(&block, 0, 0) * (1.0f / (1 << CODE_SHIFT));
    REPEAT(n, Q_TILES, {
        const int4 dots = join_parts(byte_matrix_mad(q_operand(q + n, index), k, 0));
        sums[n].scaled = fma(convert_float4(dots), scale, sums[n].scaled);
    });
#if K_HAS_OFFSETS
    const float offset = k_tile_bias(&block, 0, 0);
    REPEAT(n, Q_TILES, sums[n].scaled = fma(vload4(0, q[n].sub_block_sums[index]), offset, sums[n].scaled));
#endif
#endif
#endif
}

// Computes the products of all rows with `key` of the tile at `rows`. A centred type's key has this `step`,
// and its products leave out the centre.
INLINE void multiply_key(global uchar *rows, int key, float step, local const Queries *q, int zero, float4 *products) {
    Products sums[Q_TILES] = {0};
    NO_UNROLL
    for (int first = k_tile_SUB_BLOCKS > SUB_BLOCKS_AT_ONCE ? zero : 0; first < k_tile_SUB_BLOCKS;
         first += SUB_BLOCKS_AT_ONCE) {
        REPEAT(i, SUB_BLOCKS_AT_ONCE, {
            if (k_tile_SUB_BLOCKS % SUB_BLOCKS_AT_ONCE == 0 || first + i < k_tile_SUB_BLOCKS) {
                add_sub_block(rows, key, first, i, q, sums);
            }
        });
    }
    UNROLL
    for (int n = 0; n < Q_TILES; n++) {
        if (k_CENTRED) {
            products[n] = convert_float4(join_parts(sums[n].of_bytes)) * (step * (1.0f / (1 << CODE_SHIFT)));
        } else {
            products[n] = K_IS_FLOAT ? sums[n].of_floats.lo + sums[n].of_floats.hi : sums[n].scaled;
        }
    }
}
