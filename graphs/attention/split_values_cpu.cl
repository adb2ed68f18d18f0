// The softmax weights times V, for the CPU's decode kernel (split_cpu.cl). A row is one query and one head. For all
// rows and BLOCK_N neighbouring keys of one page, `accumulate_values` computes acc = acc * rescale + weights times V.
// It reads V straight from the cache, with its channels across the lanes. There is one version for quantized values and
// one for floating-point values. In both:
//   values    is the first of the BLOCK_N rows of V, which are V_ROW_BYTES apart
//   next      has the rows of the keys that come next, which are prefetched
//   valid     says which of the BLOCK_N slots hold keys
//   weights   is [row][key]
//
// Constants from Python:
//   BLOCK_N         as above
//   DECODE_ROWS     a task with this many rows is one tile
//   TILE_ROWS       any other takes its rows in tiles of this many, and has spare rows to fill the last
//   MAX_ROWS        the most rows in a task
//   LANES           the number of 32-bit lanes in a `vfloat` or `vint`
//   PADDED_V        the head size, rounded up to 16
//   v_...           V's format. v_CODE_BITS is 0 for a floating-point one, and v_BLOCK_BYTES is then one value's size.

#if v_CODE_BITS
// A quantized value is code * scale + bias, with one scale and bias for each block of 32. Each weight is multiplied by
// its block's scale and rounded to 16 bits. A lane then multiplies the codes of two keys by their two weights at once.
#define V_BLOCKS (PADDED_V / 32)

// The three terms of the values are summed separately.
typedef struct {
    vfloat codes[PADDED_V / LANES];
    vfloat biases[V_BLOCKS];  // The lanes are added up at the end.
    float16 centres[v_CENTRED ? PADDED_V / 16 : 1];
} Accumulator;

INLINE void clear_accumulator(Accumulator *acc) {
    NO_UNROLL
    for (int i = 0; i < PADDED_V / LANES; i++) {
        acc->codes[i] = 0;
    }
    NO_UNROLL
    for (int block = 0; block < V_BLOCKS; block++) {
        acc->biases[block] = 0;
    }
    if (v_CENTRED) {
        NO_UNROLL
        for (int i = 0; i < PADDED_V / 16; i++) {
            acc->centres[i] = 0;
        }
    }
}

// Returns the 16 channels from 16 * index on. Interleaving two keys has left each 2 * LANES channels in two
// vectors: one has the first four of every eight, and the next has the other four.
INLINE float16 read_accumulator(const Accumulator *acc, int index) {
    const float4 *fours = (const float4 *)acc->codes + index / (LANES / 8) * (LANES / 2) + index % (LANES / 8) * 2;
    const float16 codes = (float16)(fours[0], fours[LANES / 4], fours[1], fours[LANES / 4 + 1]);
    const float16 sum = codes + sum_lanes(acc->biases[index / 2]);
    return v_CENTRED ? sum + acc->centres[index] : sum;
}

// A centred type (kv4, kv3, kv2) stores a row of V as levels, times the row's step, plus the mean of its page: the
// centre. This accumulates the centre, and multiplies the weights by the steps. BLOCK_N is one page. A row that is
// nearer to zero than to the centre is stored without it, and `centre_weights` is then 0 in place of 1.
NOINLINE void apply_v_centring(Accumulator *acc, int n_rows, Centring centring, Centring next, float weights[][BLOCK_N],
                               const float *rescale) {
    UNROLL
    for (int line = 0; line < CENTRED_PAGE_SIZE + PADDED_V; line += 32) {
        PREFETCH_L2(next.step + line);
    }
    NO_UNROLL
    for (int r = 0; r < n_rows; r++) {
        float16 sums = 0;
        UNROLL
        for (int i = 0; i < BLOCK_N / 16; i++) {
            sums = fma(vload16(i, weights[r]), centre_weights(vload_half16(i, centring.step)), sums);
            vstore16(vload16(i, weights[r]) * vload_half16(i, centring.step), i, weights[r]);
        }
        const float16 weight_of_centre = sum16(sums);
        const float factor = rescale[r];
#pragma unroll 4
        for (int i = 0; i < PADDED_V / 16; i++) {
            acc[r].centres[i] = fma(vload_half16(i, centring.centre), weight_of_centre, acc[r].centres[i] * factor);
        }
    }
}

// The scales and biases of BLOCK_N keys, with a key in each lane. They are zero for a slot that holds no key.
#define KEY_VECTORS (BLOCK_N / LANES)
typedef struct {
    vfloat scale[V_BLOCKS][KEY_VECTORS];
    vfloat bias[V_BLOCKS][KEY_VECTORS];
    vfloat largest_scale[KEY_VECTORS];  // This is the largest magnitude among a key's scales.
} Scales;

INLINE void read_scales(global const uchar *values, KeyRange valid, Scales *scales) {
    NO_UNROLL
    for (int i = 0; i < KEY_VECTORS; i++) {
        // A slot that holds no key may hold NaN.
        const vint slots = IOTA_LANES + i * LANES;
        const vint is_key = slots >= valid.first && slots < valid.end;
        vfloat largest_scale = 0;
        NO_UNROLL
        for (int block = 0; block < V_BLOCKS; block++) {
            v_lanes_RegisterBlock v;
            v_lanes_gather_block(values + i * LANES * V_ROW_BYTES + block * v_BLOCK_BYTES, V_ROW_BYTES, &v);
            const vfloat scale = is_key ? v_lanes_scale(&v, 0, 0) : 0;
            scales->scale[block][i] = scale;
            largest_scale = MAX(largest_scale, fabs(scale));
#if !v_SIGNED_CODES
            scales->bias[block][i] = is_key ? v_lanes_bias(&v, 0, 0) : 0;
#endif
        }
        scales->largest_scale[i] = largest_scale;
    }
}

INLINE void accumulate_biases(Accumulator *acc, const Scales *scales, const float *weights, float rescale) {
    NO_UNROLL
    for (int block = 0; block < V_BLOCKS; block++) {
        vfloat sum = acc->biases[block] * rescale;
        UNROLL
        for (int i = 0; i < KEY_VECTORS; i++) {
            sum = fma(load_lanes(weights + i * LANES), scales->bias[block][i], sum);
        }
        acc->biases[block] = sum;
    }
}

// Scales a row's weights so that any of them times a scale fits in 16 bits. Returns the factor that undoes this.
INLINE float fit_weights(const Scales *scales, float *weights) {
    vfloat magnitudes = 1e-30f;
    UNROLL
    for (int i = 0; i < KEY_VECTORS; i++) {
        magnitudes = MAX(magnitudes, fabs(load_lanes(weights + i * LANES)) * scales->largest_scale[i]);
    }
    const float absmax = max_lanes(magnitudes);
    UNROLL
    for (int i = 0; i < KEY_VECTORS; i++) {
        store_lanes(load_lanes(weights + i * LANES) * (32767 / absmax), weights + i * LANES);
    }
    return absmax * (1.0f / 32767);
}

// Rounds each of a row's weights times its key's scale to 16 bits. A word of `pairs` has those of two neighbouring
// keys.
INLINE void quantize_weights(const float *weights, const vfloat *scales, int *pairs) {
    UNROLL
    for (int i = 0; i < KEY_VECTORS; i++) {
        // Adding ROUNDING_MAGIC leaves the nearest integer in the float's low bits.
        const vint rounded = AS(vint, fma(load_lanes(weights + i * LANES), scales[i], (vfloat)ROUNDING_MAGIC));
        const CONCAT(short, LANES) shorts = CONCAT(convert_short, LANES)(rounded);
        __builtin_memcpy(pairs + i * LANES / 2, &shorts, sizeof shorts);
    }
}

// Returns 2 * LANES of a block's codes as shorts: all 32 of them, or with 8 lanes the first or second `part`.
INLINE vshort widened_codes(global const uchar *block, int part) {
#if LANES == 16
    typedef char char32 __attribute__((ext_vector_type(32)));
    return __builtin_convertvector(AS(char32, (uint8)(v_codes(block, 0, 0), v_codes(block, 0, 4))), vshort);
#else
    return convert_short16(as_char16(v_codes(block, 0, 4 * part)));
#endif
}

// The same 2 * LANES channels of LANES keys fill half of the vector registers. A lane has one channel of two keys.
#define KEY_PAIRS (LANES / 2)
typedef struct {
    vint low[KEY_PAIRS];
    vint high[KEY_PAIRS];
} UnpackedValues;

INLINE void unpack_values(global const uchar *first_block, int part, UnpackedValues *v) {
    UNROLL
    for (int pair = 0; pair < KEY_PAIRS; pair++) {
        const vshort even_key = widened_codes(first_block + 2 * pair * V_ROW_BYTES, part);
        const vshort odd_key = widened_codes(first_block + (2 * pair + 1) * V_ROW_BYTES, part);
        v->low[pair] = AS(vint, SHUFFLE_EACH_128(even_key, odd_key, LOW_SHORTS, 8));
        v->high[pair] = AS(vint, SHUFFLE_EACH_128(even_key, odd_key, HIGH_SHORTS, 8));
    }
}

// One row's integer work on a block of channels.
#define BLOCK_PARTS (16 / LANES)
typedef struct {
    vint sums[BLOCK_PARTS][2];
    int weight_pairs[BLOCK_N / 2];
} BlockSums;

// Adds the products with one block of LANES keys to each row's sums. The keys are unpacked once for all rows.
INLINE void add_keys(BlockSums *rows, int n_rows, global const uchar *first_block, long first_pair) {
    UNROLL
    for (int part = 0; part < BLOCK_PARTS; part++) {
        UnpackedValues v;
        unpack_values(first_block, part, &v);
        NO_UNROLL
        for (BlockSums *row = rows; row < rows + n_rows; row++) {
            vint low_sum = row->sums[part][0];
            vint high_sum = row->sums[part][1];
            UNROLL
            for (int pair = 0; pair < KEY_PAIRS; pair++) {
                const vint weights = row->weight_pairs[first_pair + pair];
                low_sum = dot_shorts(low_sum, v.low[pair], weights);
                high_sum = dot_shorts(high_sum, v.high[pair], weights);
            }
            row->sums[part][0] = low_sum;
            row->sums[part][1] = high_sum;
        }
    }
}

NOINLINE void accumulate_values(Accumulator *acc, int n_rows, global const uchar *values, NextRows next, KeyRange valid,
                                float weights[][BLOCK_N], const float *rescale) {
    Scales scales;
    read_scales(values, valid, &scales);
    float weight_scale[MAX_ROWS];
    NO_UNROLL
    for (int r = 0; r < n_rows; r++) {
        if (!v_SIGNED_CODES) {
            accumulate_biases(acc + r, &scales, weights[r], rescale[r]);
        }
        weight_scale[r] = fit_weights(&scales, weights[r]);
    }

    NO_UNROLL
    for (int block = 0; block < V_BLOCKS; block++) {
        BlockSums rows[MAX_ROWS];
        NO_UNROLL
        for (int r = 0; r < n_rows; r++) {
            quantize_weights(weights[r], scales.scale[block], rows[r].weight_pairs);
            UNROLL
            for (int i = 0; i < 2 * BLOCK_PARTS; i++) {
                rows[r].sums[i / 2][i % 2] = 0;
            }
        }
        NO_UNROLL
        for (long j = valid.first / LANES * LANES; j < valid.end; j += LANES) {
            prefetch_span(next, V_ROW_BYTES, (block * BLOCK_N + j) * v_BLOCK_BYTES, LANES * v_BLOCK_BYTES);
            add_keys(rows, n_rows, values + j * V_ROW_BYTES + block * v_BLOCK_BYTES, j / 2);
        }
        NO_UNROLL
        for (int r = 0; r < n_rows; r++) {
            vfloat *totals = acc[r].codes + block * 32 / LANES;
            const vfloat scale = weight_scale[r];
            const float factor = rescale[r];
            UNROLL
            for (int i = 0; i < 2 * BLOCK_PARTS; i++) {
                totals[i] = fma(TO_FLOATS(rows[r].sums[i / 2][i % 2]), scale, totals[i] * factor);
            }
        }
    }
}

#else
typedef struct {
    float16 values[PADDED_V / 16];
} Accumulator;

INLINE void clear_accumulator(Accumulator *acc) {
    NO_UNROLL
    for (int i = 0; i < PADDED_V / 16; i++) {
        acc->values[i] = 0;
    }
}

// Returns the 16 channels from 16 * index on.
INLINE float16 read_accumulator(const Accumulator *acc, int index) {
    return acc->values[index];
}

// Where the registers allow it, two vectors of channels are summed at once. They share each weight, and give the FMA
// units enough independent work.
#define VECTORS_AT_ONCE (LANES == 16 && PADDED_V % 32 == 0 ? 2 : 1)

INLINE void accumulate_tile(const int tile_rows, Accumulator *acc, global const uchar *values, NextRows next,
                            KeyRange valid, const float weights[][BLOCK_N], const float *rescale) {
    NO_UNROLL
    for (uint first = 0; first < PADDED_V / 16; first += VECTORS_AT_ONCE) {
        float16 sums[VECTORS_AT_ONCE][TILE_ROWS];
        UNROLL
        for (int i = 0; i < VECTORS_AT_ONCE; i++) {
            UNROLL
            for (int r = 0; r < tile_rows; r++) {
                sums[i][r] = acc[r].values[first + i] * rescale[r];
            }
        }
        NO_UNROLL
        for (long j = valid.first; j < valid.end; j++) {
            const long offset = (first * BLOCK_N + j * VECTORS_AT_ONCE) * 16 * v_BLOCK_BYTES;
            UNROLL
            for (int line = 0; line < VECTORS_AT_ONCE * 16 * v_BLOCK_BYTES; line += 64) {
                prefetch_line(next, V_ROW_BYTES, offset + line);
            }
            UNROLL
            for (int i = 0; i < VECTORS_AT_ONCE; i++) {
                UNROLL
                for (int r = 0; r < tile_rows; r++) {
                    sums[i][r] =
                        fma((float16)weights[r][j], v_dequantize16(values + j * V_ROW_BYTES, first + i), sums[i][r]);
                }
            }
        }
        UNROLL
        for (int i = 0; i < VECTORS_AT_ONCE; i++) {
            UNROLL
            for (int r = 0; r < tile_rows; r++) {
                acc[r].values[first + i] = sums[i][r];
            }
        }
    }
}

// Each tile reads the values again, from L1. Widening them is part of the load, so there is no unpacking to share.
NOINLINE void accumulate_values(Accumulator *acc, int n_rows, global const uchar *values, NextRows next, KeyRange valid,
                                const float weights[][BLOCK_N], const float *rescale) {
    if (DECODE_ROWS != TILE_ROWS && n_rows == DECODE_ROWS) {
        accumulate_tile(DECODE_ROWS, acc, values, next, valid, weights, rescale);
        return;
    }
    NO_UNROLL
    for (long first = 0; first < n_rows; first += TILE_ROWS) {
        accumulate_tile(TILE_ROWS, acc + first, values, next, valid, weights + first, rescale + first);
    }
}
#endif
