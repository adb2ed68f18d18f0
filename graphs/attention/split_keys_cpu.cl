// The first half of split_cpu.cl: the scores of ROWS queries for a tile of KEYS keys.
// `keys` is the tile's first slot, `next` the tile to prefetch, and `real` the part that holds keys of this task.
#define EACH_ROW UNROLL for (int r = 0; r < ROWS; r++)

#if k_CODE_BITS
// Quantized keys are turned to lie across the lanes, and their codes multiply Q as 16-bit integers.
#define BLOCKS_K (PADDED_K / 32)
typedef struct { int words[ROWS][PADDED_K / 2]; float sums[ROWS][BLOCKS_K], step[ROWS]; float16 values[ROWS][k_CENTRED ? PADDED_K / 16 : 1]; } Queries;

INLINE void set_query(Queries *queries, int r, global const float *q, float factor) {
    float16 peaks = 1e-30f;
    NO_UNROLL for (int i = 0; i < PADDED_K / 16; i++) peaks = MAX(peaks, fabs(vload16(i, q)));
    float peak = max16(peaks), inverse = 32767 / peak;
    queries->step[r] = factor * (peak / 32767);
    NO_UNROLL for (int block = 0; block < BLOCKS_K; block++) {
        float16 sums = 0;
        UNROLL for (int i = 2 * block; i < 2 * block + 2; i++) {
            float16 rounded = fma(vload16(i, q), (float16)inverse, (float16)ROUNDING_MAGIC);
            // A word of codes opens into its even and its odd bytes.
            vstore8(as_int8(convert_short16(as_int16(rounded)).s021346578a9bcedf), i, queries->words[r]);
            sums += rounded - ROUNDING_MAGIC;
            if (k_CENTRED) queries->values[r][i] = vload16(i, q) * factor;
        }
        queries->sums[r][block] = sum16(sums);
    }
}

NOINLINE void score(const Queries *queries, global const uchar *keys, global const uchar *next, Span real, float scores[][KEYS]) {
    NO_UNROLL for (int j = real.first / LANES * LANES; j < real.end; j += LANES) {
        vfloat totals[ROWS];
        EACH_ROW totals[r] = 0;
        NO_UNROLL for (int block = 0; block < BLOCKS_K; block++) {
            UNROLL for (int line = 0; line < LANES * k_BLOCK_BYTES; line += 64)
                PREFETCH_L2(next + j * K_ROW_BYTES + block * LANES * k_BLOCK_BYTES + line);
            k_lanes_RegisterBlock gathered;
            k_lanes_gather_block(keys + j * K_ROW_BYTES + block * k_BLOCK_BYTES, K_ROW_BYTES, &gathered);
            vint sums[ROWS];
            EACH_ROW sums[r] = 0;
            UNROLL for (int word = 0; word < 8; word++) {
                vshort four = AS(vshort, k_lanes_codes(&gathered, 0, word));
                vint even = AS(vint, k_SIGNED_CODES ? four << (short)8 >> (short)8 : four & (short)255), odd = AS(vint, four >> (short)8);
                EACH_ROW sums[r] = dot_shorts(sums[r], even, (vint)queries->words[r][16 * block + 2 * word]);
                EACH_ROW sums[r] = dot_shorts(sums[r], odd, (vint)queries->words[r][16 * block + 2 * word + 1]);
            }
            EACH_ROW totals[r] = fma(TO_FLOATS(sums[r]), k_lanes_scale(&gathered, 0, 0), totals[r]);
#if !k_SIGNED_CODES
            EACH_ROW totals[r] = fma((vfloat)queries->sums[r][block], k_lanes_bias(&gathered, 0, 0), totals[r]);
#endif
        }
        EACH_ROW store_lanes(totals[r] * queries->step[r], scores[r] + j);
    }
}

// From the scores of a centred type's levels to those of its keys. A tile is one group.
NOINLINE void frame_scores(const Queries *queries, Centring frame, Centring next, float scores[][KEYS]) {
    UNROLL for (int line = 0; line < CENTRED_PAGE_SIZE + PADDED_K; line += 32) PREFETCH_L2(next.step + line);
    float16 sums[ROWS];
    EACH_ROW sums[r] = 0;
    NO_UNROLL for (int i = 0; i < PADDED_K / 16; i++) EACH_ROW sums[r] = fma(queries->values[r][i], vload_half16(i, frame.centre), sums[r]);
    UNROLL for (int i = 0; i < KEYS / 16; i++) {
        const float16 steps = vload_half16(i, frame.step);
        EACH_ROW vstore16(fma(vload16(i, scores[r]), steps, centre_weights(steps) * sum16(sums[r])), i, scores[r]);
    }
}

#else
// A floating-point key's values lie across the lanes, and are summed afterwards.
typedef struct { float16 values[PADDED_K / 16][ROWS]; } Queries;

INLINE void set_query(Queries *queries, int r, global const float *q, float factor) {
    NO_UNROLL for (int i = 0; i < PADDED_K / 16; i++) queries->values[i][r] = vload16(i, q) * factor;
}

// Sums neighbouring lanes: three rounds turn eight vectors into their eight totals.
INLINE float8 fold(float8 a, float8 b) { return (float8)(a.s02, b.s02, a.s46, b.s46) + (float8)(a.s13, b.s13, a.s57, b.s57); }
INLINE float8 totals_of(const float8 *x) {
    float8 low = fold(fold(x[0], x[1]), fold(x[2], x[3])), high = fold(fold(x[4], x[5]), fold(x[6], x[7]));
    return (float8)(low.lo, high.lo) + (float8)(low.hi, high.hi);
}

NOINLINE void score(const Queries *queries, global const uchar *keys, global const uchar *next, Span real, float scores[][KEYS]) {
    float8 partial[ROWS][KEYS];
    if (real.end - real.first < KEYS) NO_UNROLL for (int j = 0; j < KEYS; j++) EACH_ROW partial[r][j] = 0;
    NO_UNROLL for (int j = real.first; j < real.end; j++) {
        float16 sums[ROWS];
        EACH_ROW sums[r] = 0;
        _Pragma("unroll 8") for (uint i = 0; i < PADDED_K / 16; i++) {
            if (i * 16 * k_BLOCK_BYTES % 64 == 0) PREFETCH_L2(next + j * K_ROW_BYTES + i * 16 * k_BLOCK_BYTES);
            float16 k = k_dequantize16(keys + j * K_ROW_BYTES, i);
            EACH_ROW sums[r] = fma(queries->values[i][r], k, sums[r]);
        }
        EACH_ROW partial[r][j] = sums[r].lo + sums[r].hi;
    }
    NO_UNROLL for (int r = 0; r < ROWS; r++) NO_UNROLL for (int j = 0; j < KEYS; j += 8) vstore8(totals_of(partial[r] + j), 0, scores[r] + j);
}
#endif
