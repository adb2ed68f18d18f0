// The softmax weights times V, for the CPU's decode kernel (split_cpu.cl). A row is one query and one head. For ROWS
// rows and BLOCK_N neighbouring keys of one page, `accumulate_values` computes acc = acc * rescale + weights times V.
// It reads V straight from the cache, with its channels across the lanes. There is one version for quantized values and
// one for floating-point values. In both:
//   values    is the first of the BLOCK_N rows of V, which are V_ROW_BYTES apart
//   next      is the same for the keys that come next, which are prefetched
//   valid     says which of the BLOCK_N slots hold keys
//   weights   is [row][key]
//
// Constants from Python:
//   ROWS, BLOCK_N   as above
//   LANES           the number of 32-bit lanes in a `vfloat` or `vint`
//   PADDED_V        the head size, rounded up to 16
//   v_...           V's format. v_CODE_BITS is 0 for a floating-point one, and v_BLOCK_BYTES is then one value's size.

#if v_CODE_BITS
// A quantized value is code * scale + bias, with one scale and bias for each block of 32. Each weight is multiplied by
// its block's scale and rounded to 16 bits. A lane then multiplies the codes of two keys by their two weights at once.
#define V_BLOCKS (PADDED_V / 32)

// The three terms of the values are summed separately.
typedef struct {
    vfloat codes[ROWS][PADDED_V / LANES];
    vfloat biases[ROWS][V_BLOCKS];  // The lanes are added up at the end.
    float16 centres[ROWS][v_CENTRED ? PADDED_V / 16 : 1];
} Accumulator;

INLINE void clear_accumulator(Accumulator *acc, int r) {
    NO_UNROLL
    for (int i = 0; i < PADDED_V / LANES; i++) {
        acc->codes[r][i] = 0;
    }
    NO_UNROLL
    for (int block = 0; block < V_BLOCKS; block++) {
        acc->biases[r][block] = 0;
    }
    if (v_CENTRED) {
        NO_UNROLL
        for (int i = 0; i < PADDED_V / 16; i++) {
            acc->centres[r][i] = 0;
        }
    }
}

// Returns the 16 channels of row `r` from 16 * index on. Interleaving two keys has left each 2 * LANES channels in two
// vectors: one has the first four of every eight, and the next has the other four.
INLINE float16 read_accumulator(const Accumulator *acc, int r, int index) {
    const float4 *fours = (const float4 *)acc->codes[r] + index / (LANES / 8) * (LANES / 2) + index % (LANES / 8) * 2;
    const float16 codes = (float16)(fours[0], fours[LANES / 4], fours[1], fours[LANES / 4 + 1]);
    const float16 sum = codes + sum_lanes(acc->biases[r][index / 2]);
    return v_CENTRED ? sum + acc->centres[r][index] : sum;
}

// A centred type (kv4, kv3, kv2) stores a row of V as levels, times the row's step, plus the mean of its page: the
// centre. This accumulates the centre, and multiplies the weights by the steps. BLOCK_N is one page. A row that is
// nearer to zero than to the centre is stored without it, and `centre_weights` is then 0 in place of 1.
NOINLINE void apply_v_centring(Accumulator *acc, Centring centring, Centring next, float weights[][BLOCK_N],
                               const float *rescale) {
    UNROLL
    for (int line = 0; line < CENTRED_PAGE_SIZE + PADDED_V; line += 32) {
        PREFETCH_L2(next.step + line);
    }
    float weight_of_centre[ROWS];
    UNROLL
    for (int r = 0; r < ROWS; r++) {
        float16 sums = 0;
        UNROLL
        for (int i = 0; i < BLOCK_N / 16; i++) {
            sums = fma(vload16(i, weights[r]), centre_weights(vload_half16(i, centring.step)), sums);
            vstore16(vload16(i, weights[r]) * vload_half16(i, centring.step), i, weights[r]);
        }
        weight_of_centre[r] = sum16(sums);
    }
    NO_UNROLL
    for (int i = 0; i < PADDED_V / 16; i++) {
        UNROLL
        for (int r = 0; r < ROWS; r++) {
            const float16 centre = vload_half16(i, centring.centre);
            acc->centres[r][i] = fma(centre, (float16)weight_of_centre[r], acc->centres[r][i] * rescale[r]);
        }
    }
}

// Reads the blocks' scales, as [vector of keys][block], and accumulates their biases. The lanes of absmax[r] bound the
// magnitude of any weight of row `r` times a scale.
INLINE void read_scales(Accumulator *acc, global const uchar *values, KeyRange valid, const float weights[][BLOCK_N],
                        const float *rescale, vfloat scales[][V_BLOCKS], vfloat *absmax) {
    const int first_vector = valid.first / LANES;
    const int end_vector = (valid.end + LANES - 1) / LANES;
    UNROLL
    for (int r = 0; r < ROWS; r++) {
        absmax[r] = 1e-30f;
    }
#if !v_SIGNED_CODES
    NO_UNROLL
    for (int block = 0; block < V_BLOCKS; block++) {
        UNROLL
        for (int r = 0; r < ROWS; r++) {
            acc->biases[r][block] *= rescale[r];
        }
    }
#endif
    NO_UNROLL
    for (int i = first_vector; i < end_vector; i++) {
        // A slot that holds no key may hold NaN.
        const vint slots = IOTA_LANES + i * LANES;
        const vint is_key = slots >= valid.first && slots < valid.end;
        vfloat largest_scale = 0;
        NO_UNROLL
        for (int block = 0; block < V_BLOCKS; block++) {
            v_lanes_RegisterBlock v;
            v_lanes_gather_block(values + i * LANES * V_ROW_BYTES + block * v_BLOCK_BYTES, V_ROW_BYTES, &v);
            const vfloat scale = is_key ? v_lanes_scale(&v, 0, 0) : 0;
            scales[i][block] = scale;
            largest_scale = MAX(largest_scale, fabs(scale));
#if !v_SIGNED_CODES
            const vfloat bias = is_key ? v_lanes_bias(&v, 0, 0) : 0;
            UNROLL
            for (int r = 0; r < ROWS; r++) {
                acc->biases[r][block] = fma(load_lanes(weights[r] + i * LANES), bias, acc->biases[r][block]);
            }
#endif
        }
        UNROLL
        for (int r = 0; r < ROWS; r++) {
            absmax[r] = MAX(absmax[r], fabs(load_lanes(weights[r] + i * LANES)) * largest_scale);
        }
    }
}

// Rounds each weight times its block's scale to 16 bits. A word of `weight_pairs` holds those of two neighbouring keys,
// and row `r` must later be multiplied by weight_scale[r].
INLINE void quantize_weights(KeyRange valid, const float weights[][BLOCK_N], const vfloat scales[][V_BLOCKS],
                             const vfloat *absmax, int weight_pairs[][ROWS][BLOCK_N / 2], float *weight_scale) {
    const int first_vector = valid.first / LANES;
    const int end_vector = (valid.end + LANES - 1) / LANES;
    NO_UNROLL
    for (int r = 0; r < ROWS; r++) {
        const float row_absmax = max_lanes(absmax[r]);
        weight_scale[r] = row_absmax * (1.0f / 32767);
        NO_UNROLL
        for (int i = first_vector; i < end_vector; i++) {
            const vfloat weight = load_lanes(weights[r] + i * LANES) * (32767 / row_absmax);
            UNROLL
            for (int block = 0; block < V_BLOCKS; block++) {
                // Adding ROUNDING_MAGIC leaves the nearest integer in the float's low bits.
                const vint rounded = AS(vint, fma(weight, scales[i][block], (vfloat)ROUNDING_MAGIC));
                const CONCAT(short, LANES) shorts = CONCAT(convert_short, LANES)(rounded);
                __builtin_memcpy(weight_pairs[block][r] + i * LANES / 2, &shorts, sizeof shorts);
            }
        }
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

NOINLINE void accumulate_values(Accumulator *acc, global const uchar *values, global const uchar *next, KeyRange valid,
                                const float weights[][BLOCK_N], const float *rescale) {
    vfloat scales[BLOCK_N / LANES][V_BLOCKS];
    vfloat absmax[ROWS];
    read_scales(acc, values, valid, weights, rescale, scales, absmax);
    float weight_scale[ROWS];
    int weight_pairs[V_BLOCKS][ROWS][BLOCK_N / 2] ALIGNED;
    quantize_weights(valid, weights, scales, absmax, weight_pairs, weight_scale);

    NO_UNROLL
    for (int block = 0; block < V_BLOCKS; block++) {
        UNROLL
        for (int part = 0; part < 16 / LANES; part++) {
            vint low_sums[ROWS];
            vint high_sums[ROWS];
            UNROLL
            for (int r = 0; r < ROWS; r++) {
                high_sums[r] = 0;
                low_sums[r] = 0;
            }
            NO_UNROLL
            for (long pair = valid.first / 2; pair < (valid.end + 1) / 2; pair++) {
                if (part == 0) {
                    UNROLL
                    for (int line = 0; line < 2 * v_BLOCK_BYTES; line += 64) {
                        PREFETCH_L2(next + (block * BLOCK_N + 2 * pair) * v_BLOCK_BYTES + line);
                    }
                }
                // Interleave the two keys' codes, so that a lane has one channel of both.
                global const uchar *even_block = values + 2 * pair * V_ROW_BYTES + block * v_BLOCK_BYTES;
                const vshort even_key = widened_codes(even_block, part);
                const vshort odd_key = widened_codes(even_block + V_ROW_BYTES, part);
                const vint low = AS(vint, SHUFFLE_EACH_128(even_key, odd_key, LOW_SHORTS, 8));
                const vint high = AS(vint, SHUFFLE_EACH_128(even_key, odd_key, HIGH_SHORTS, 8));
                UNROLL
                for (int r = 0; r < ROWS; r++) {
                    const vint weight = weight_pairs[block][r][pair];
                    low_sums[r] = dot_shorts(low_sums[r], low, weight);
                    high_sums[r] = dot_shorts(high_sums[r], high, weight);
                }
            }
            UNROLL
            for (int r = 0; r < ROWS; r++) {
                vfloat *sums = acc->codes[r] + block * 32 / LANES + 2 * part;
                sums[0] = fma(TO_FLOATS(low_sums[r]), (vfloat)weight_scale[r], sums[0] * rescale[r]);
                sums[1] = fma(TO_FLOATS(high_sums[r]), (vfloat)weight_scale[r], sums[1] * rescale[r]);
            }
        }
    }
}

#else
typedef struct {
    float16 values[PADDED_V / 16][ROWS];
} Accumulator;

INLINE void clear_accumulator(Accumulator *acc, int r) {
    NO_UNROLL
    for (int i = 0; i < PADDED_V / 16; i++) {
        acc->values[i][r] = 0;
    }
}

// Returns the 16 channels of row `r` from 16 * index on.
INLINE float16 read_accumulator(const Accumulator *acc, int r, int index) {
    return acc->values[index][r];
}

// Where the registers allow it, two vectors of channels are summed at once. They share each weight, and give the FMA
// units enough independent work.
#define VECTORS_AT_ONCE (LANES == 16 && PADDED_V % 32 == 0 ? 2 : 1)

NOINLINE void accumulate_values(Accumulator *acc, global const uchar *values, global const uchar *next, KeyRange valid,
                                const float weights[][BLOCK_N], const float *rescale) {
    NO_UNROLL
    for (uint first = 0; first < PADDED_V / 16; first += VECTORS_AT_ONCE) {
        float16 sums[VECTORS_AT_ONCE][ROWS];
        UNROLL
        for (int i = 0; i < VECTORS_AT_ONCE; i++) {
            UNROLL
            for (int r = 0; r < ROWS; r++) {
                sums[i][r] = acc->values[first + i][r] * rescale[r];
            }
        }
        NO_UNROLL
        for (long j = valid.first; j < valid.end; j++) {
            UNROLL
            for (int line = 0; line < VECTORS_AT_ONCE * 16 * v_BLOCK_BYTES; line += 64) {
                PREFETCH_L2(next + (first * BLOCK_N + j * VECTORS_AT_ONCE) * 16 * v_BLOCK_BYTES + line);
            }
            UNROLL
            for (int i = 0; i < VECTORS_AT_ONCE; i++) {
                UNROLL
                for (int r = 0; r < ROWS; r++) {
                    sums[i][r] =
                        fma((float16)weights[r][j], v_dequantize16(values + j * V_ROW_BYTES, first + i), sums[i][r]);
                }
            }
        }
        UNROLL
        for (int i = 0; i < VECTORS_AT_ONCE; i++) {
            UNROLL
            for (int r = 0; r < ROWS; r++) {
                acc->values[first + i][r] = sums[i][r];
            }
        }
    }
}
#endif
