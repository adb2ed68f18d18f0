// The second half of split_cpu.cl: ROWS sums of a tile's values, which lie across the lanes.
// `values` is the tile's first slot, `next` the tile to prefetch, and `real` the part that holds keys of this task.
#if v_CODE_BITS
// Two keys' codes share each lane, and multiply their weights as 16-bit integers. A weight takes in its block's scale.
#define BLOCKS_V (PADDED_V / 32)
typedef struct { vfloat of_codes[ROWS][PADDED_V / LANES], of_biases[ROWS][BLOCKS_V]; float16 of_centres[ROWS][v_CENTRED ? PADDED_V / 16 : 1]; } Sums;

INLINE void clear_sums(Sums *sums, int r) {
    NO_UNROLL for (int i = 0; i < PADDED_V / LANES; i++) sums->of_codes[r][i] = 0;
    NO_UNROLL for (int block = 0; block < BLOCKS_V; block++) sums->of_biases[r][block] = 0;
    if (v_CENTRED) NO_UNROLL for (int i = 0; i < PADDED_V / 16; i++) sums->of_centres[r][i] = 0;
}

// Pairing keys leaves each 2 * LANES values in two vectors: the first four of each eight, and then the other four.
INLINE float16 read_sums(const Sums *sums, int r, int index) {
    const float4 *fours = (const float4 *)sums->of_codes[r] + index / (LANES / 8) * (LANES / 2) + index % (LANES / 8) * 2;
    const float16 sum = (float16)(fours[0], fours[LANES / 4], fours[1], fours[LANES / 4 + 1]) + sum_lanes(sums->of_biases[r][index / 2]);
    return v_CENTRED ? sum + sums->of_centres[r][index] : sum;
}

// Adds a centred type's centre, and turns the weights of its keys into those of its levels. A tile is one group.
NOINLINE void frame_weights(Sums *sums, Centring frame, Centring next, float weights[][KEYS], const float *fade) {
    UNROLL for (int line = 0; line < CENTRED_PAGE_SIZE + PADDED_V; line += 32) PREFETCH_L2(next.step + line);
    float totals[ROWS];
    EACH_ROW {
        float16 total = 0;
        UNROLL for (int i = 0; i < KEYS / 16; i++) {
            total = fma(vload16(i, weights[r]), centre_weights(vload_half16(i, frame.step)), total);
            vstore16(vload16(i, weights[r]) * vload_half16(i, frame.step), i, weights[r]);
        }
        totals[r] = sum16(total);
    }
    NO_UNROLL for (int i = 0; i < PADDED_V / 16; i++)
        EACH_ROW sums->of_centres[r][i] = fma(vload_half16(i, frame.centre), (float16)totals[r], sums->of_centres[r][i] * fade[r]);
}

INLINE vshort widened_codes(global const uchar *block, int part) {
#if LANES == 16
    typedef char char32 __attribute__((ext_vector_type(32)));
    return __builtin_convertvector(AS(char32, (uint8)(v_codes(block, 0, 0), v_codes(block, 0, 4))), vshort);
#else
    return convert_short16(as_char16(v_codes(block, 0, 4 * part)));
#endif
}

NOINLINE void add_values(Sums *sums, global const uchar *values, global const uchar *next, Span real, const float weights[][KEYS],
                        const float *fade) {
    const int first = real.first / LANES, end = (real.end + LANES - 1) / LANES;
    vfloat scales[KEYS / LANES][BLOCKS_V], peaks[ROWS];
    EACH_ROW peaks[r] = 1e-30f;
#if !v_SIGNED_CODES
    NO_UNROLL for (int block = 0; block < BLOCKS_V; block++) EACH_ROW sums->of_biases[r][block] *= fade[r];
#endif
    NO_UNROLL for (int g = first; g < end; g++) {
        // A slot that holds no key may hold NaN.
        vint is_key = IOTA_LANES + g * LANES >= real.first && IOTA_LANES + g * LANES < real.end;
        vfloat largest = 0;
        NO_UNROLL for (int block = 0; block < BLOCKS_V; block++) {
            v_lanes_RegisterBlock gathered;
            v_lanes_gather_block(values + g * LANES * V_ROW_BYTES + block * v_BLOCK_BYTES, V_ROW_BYTES, &gathered);
            vfloat step = scales[g][block] = is_key ? v_lanes_scale(&gathered, 0, 0) : 0;
            largest = MAX(largest, fabs(step));
#if !v_SIGNED_CODES
            vfloat offset = is_key ? v_lanes_bias(&gathered, 0, 0) : 0;
            EACH_ROW sums->of_biases[r][block] = fma(load_lanes(weights[r] + g * LANES), offset, sums->of_biases[r][block]);
#endif
        }
        EACH_ROW peaks[r] = MAX(peaks[r], fabs(load_lanes(weights[r] + g * LANES)) * largest);
    }
    float gain[ROWS];
    int pairs[BLOCKS_V][ROWS][KEYS / 2] ALIGNED;
    NO_UNROLL for (int r = 0; r < ROWS; r++) {
        float peak = max_lanes(peaks[r]);
        gain[r] = peak * (1.0f / 32767);
        NO_UNROLL for (int g = first; g < end; g++) {
            vfloat weight = load_lanes(weights[r] + g * LANES) * (32767 / peak);
            UNROLL for (int block = 0; block < BLOCKS_V; block++) {
                CONCAT(short, LANES) rounded = CONCAT(convert_short, LANES)(AS(vint, fma(weight, scales[g][block], (vfloat)ROUNDING_MAGIC)));
                __builtin_memcpy(pairs[block][r] + g * LANES / 2, &rounded, sizeof rounded);
            }
        }
    }
    NO_UNROLL for (int block = 0; block < BLOCKS_V; block++) UNROLL for (int part = 0; part < 16 / LANES; part++) {
        vint low[ROWS], high[ROWS];
        EACH_ROW low[r] = high[r] = 0;
        NO_UNROLL for (long pair = real.first / 2; pair < (real.end + 1) / 2; pair++) {
            if (!part) UNROLL for (int line = 0; line < 2 * v_BLOCK_BYTES; line += 64) PREFETCH_L2(next + (block * KEYS + 2 * pair) * v_BLOCK_BYTES + line);
            global const uchar *at = values + 2 * pair * V_ROW_BYTES + block * v_BLOCK_BYTES;
            vshort one = widened_codes(at, part), other = widened_codes(at + V_ROW_BYTES, part);
            vint lows = AS(vint, SHUFFLE_EACH_128(one, other, LOW_SHORTS, 8)), highs = AS(vint, SHUFFLE_EACH_128(one, other, HIGH_SHORTS, 8));
            EACH_ROW {
                vint weight = pairs[block][r][pair];
                low[r] = dot_shorts(low[r], lows, weight), high[r] = dot_shorts(high[r], highs, weight);
            }
        }
        EACH_ROW {
            vfloat *out = sums->of_codes[r] + block * 32 / LANES + 2 * part;
            out[0] = fma(TO_FLOATS(low[r]), (vfloat)gain[r], out[0] * fade[r]);
            out[1] = fma(TO_FLOATS(high[r]), (vfloat)gain[r], out[1] * fade[r]);
        }
    }
}

#else
typedef struct { float16 values[PADDED_V / 16][ROWS]; } Sums;

INLINE void clear_sums(Sums *sums, int r) { NO_UNROLL for (int i = 0; i < PADDED_V / 16; i++) sums->values[i][r] = 0; }
INLINE float16 read_sums(const Sums *sums, int r, int index) { return sums->values[index][r]; }

// Two vectors at a time, where they fit the registers, share each weight and make chains enough for the FMA units.
#define ABREAST (LANES == 16 && PADDED_V % 32 == 0 ? 2 : 1)
#define EACH_SUM UNROLL for (int a = 0; a < ABREAST; a++) EACH_ROW

NOINLINE void add_values(Sums *sums, global const uchar *values, global const uchar *next, Span real, const float weights[][KEYS],
                        const float *fade) {
    NO_UNROLL for (uint i = 0; i < PADDED_V / 16; i += ABREAST) {
        float16 totals[ABREAST][ROWS];
        EACH_SUM totals[a][r] = sums->values[i + a][r] * fade[r];
        NO_UNROLL for (long j = real.first; j < real.end; j++) {
            UNROLL for (int line = 0; line < ABREAST * 16 * v_BLOCK_BYTES; line += 64) PREFETCH_L2(next + (i * KEYS + j * ABREAST) * 16 * v_BLOCK_BYTES + line);
            EACH_SUM totals[a][r] = fma((float16)weights[r][j], v_dequantize16(values + j * V_ROW_BYTES, i + a), totals[a][r]);
        }
        EACH_SUM sums->values[i + a][r] = totals[a][r];
    }
}
#endif
