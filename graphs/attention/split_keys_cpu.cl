// Q times K for the CPU's decode kernel (split_cpu.cl). A row is one query and one head. `compute_scores` gives the
// scores of all rows for BLOCK_N neighbouring keys of one page, and reads K straight from the cache. There is one
// version for quantized keys and one for floating-point keys. In both:
//   keys     is the first of the BLOCK_N rows of K, which are K_ROW_BYTES apart
//   next     has the rows of the keys that come next, which are prefetched
//   valid    says which of the BLOCK_N slots hold keys. The other slots' scores are left undefined.
//   scores   is [row][key]
//
// Constants from Python:
//   BLOCK_N         as above
//   DECODE_ROWS     a task with this many rows is one tile
//   TILE_ROWS       any other takes its rows in tiles of this many, and has spare rows to fill the last
//   LANES           the number of 32-bit lanes in a `vfloat` or `vint`
//   PADDED_K        the head size, rounded up to 16
//   k_...           K's format. k_CODE_BITS is 0 for a floating-point one, and k_BLOCK_BYTES is then one value's size.

#if k_CODE_BITS
// A quantized value is code * scale + bias, with one scale and bias for each block of 32. Each lane takes one key, and
// its codes multiply Q as 16-bit integers.
#define K_BLOCKS (PADDED_K / 32)

typedef struct {
    float16 floats[k_CENTRED ? PADDED_K / 16 : 1];  // Only a centred type needs Q in f32.
    int words[PADDED_K / 2];                        // Each word holds two of Q's 16-bit integers.
    float block_sums[K_BLOCKS];                     // These sums of the integers multiply the blocks' biases.
    float scale;
} Query;

// Quantizes `q` times `factor`.
INLINE void load_query(Query *query, global const float *q, float factor) {
    float16 magnitudes = 1e-30f;
    NO_UNROLL
    for (int i = 0; i < PADDED_K / 16; i++) {
        magnitudes = MAX(magnitudes, fabs(vload16(i, q)));
    }
    const float absmax = max16(magnitudes);
    const float inverse_scale = 32767 / absmax;
    query->scale = factor * (absmax / 32767);
    NO_UNROLL
    for (int block = 0; block < K_BLOCKS; block++) {
        float16 sums = 0;
        UNROLL
        for (int i = 2 * block; i < 2 * block + 2; i++) {
            // Adding ROUNDING_MAGIC leaves the nearest integer in the float's low bits.
            const float16 rounded = fma(vload16(i, q), (float16)inverse_scale, (float16)ROUNDING_MAGIC);
            // Four codes are unpacked into their even and their odd bytes, so Q takes the order 0, 2, 1, 3.
            vstore8(as_int8(convert_short16(as_int16(rounded)).s021346578a9bcedf), i, query->words);
            sums += rounded - ROUNDING_MAGIC;
            if (k_CENTRED) {
                query->floats[i] = vload16(i, q) * factor;
            }
        }
        query->block_sums[block] = sum16(sums);
    }
}

// One quantized block of LANES keys, ready to be multiplied.
typedef struct {
    vint words[16];  // Two 16-bit codes each.
    vfloat scale;
    vfloat bias;
} UnpackedKeys;

INLINE void unpack_keys(global const uchar *first_block, UnpackedKeys *k) {
    // This transposes the same block of LANES keys, so that each lane has one key's.
    k_lanes_RegisterBlock block;
    k_lanes_gather_block(first_block, K_ROW_BYTES, &block);
    UNROLL
    for (int word = 0; word < 8; word++) {
        const vshort codes = AS(vshort, k_lanes_codes(&block, 0, word));
        k->words[2 * word] = AS(vint, k_SIGNED_CODES ? codes << (short)8 >> (short)8 : codes & (short)255);
        k->words[2 * word + 1] = AS(vint, codes >> (short)8);
    }
    k->scale = k_lanes_scale(&block, 0, 0);
#if !k_SIGNED_CODES
    k->bias = k_lanes_bias(&block, 0, 0);
#endif
}

// Adds the products of a tile of rows with block number `block` of the keys to `qk`.
INLINE void add_block(const int tile_rows, const Query *q, int block, const UnpackedKeys *k, vfloat *qk) {
    vint dots[TILE_ROWS];
    UNROLL
    for (int r = 0; r < tile_rows; r++) {
        dots[r] = 0;
    }
    UNROLL
    for (int word = 0; word < 16; word++) {
        UNROLL
        for (int r = 0; r < tile_rows; r++) {
            dots[r] = dot_shorts(dots[r], k->words[word], (vint)q[r].words[16 * block + word]);
        }
    }
    UNROLL
    for (int r = 0; r < tile_rows; r++) {
        qk[r] = fma(TO_FLOATS(dots[r]), k->scale, qk[r]);
#if !k_SIGNED_CODES
        qk[r] = fma((vfloat)q[r].block_sums[block], k->bias, qk[r]);
#endif
    }
}

// Each block of the keys is unpacked once, and stays in registers while the tiles of rows use it.
INLINE void score_tiles(const int tile_rows, const Query *q, int n_rows, global const uchar *keys, NextRows next,
                        KeyRange valid, float scores[][BLOCK_N]) {
    NO_UNROLL
    for (int j = valid.first / LANES * LANES; j < valid.end; j += LANES) {
        vfloat qk[MAX_ROWS];
        NO_UNROLL
        for (long first = 0; first < n_rows; first += tile_rows) {
            UNROLL
            for (int r = 0; r < tile_rows; r++) {
                qk[first + r] = 0;
            }
        }
        NO_UNROLL
        for (int block = 0; block < K_BLOCKS; block++) {
            prefetch_span(next, K_ROW_BYTES, j * K_ROW_BYTES + block * LANES * k_BLOCK_BYTES, LANES * k_BLOCK_BYTES);
            UnpackedKeys k;
            unpack_keys(keys + j * K_ROW_BYTES + block * k_BLOCK_BYTES, &k);
            NO_UNROLL
            for (long first = 0; first < n_rows; first += tile_rows) {
                add_block(tile_rows, q + first, block, &k, qk + first);
            }
        }
        NO_UNROLL
        for (long first = 0; first < n_rows; first += tile_rows) {
            UNROLL
            for (int r = 0; r < tile_rows; r++) {
                store_lanes(qk[first + r] * q[first + r].scale, scores[first + r] + j);
            }
        }
    }
}

// A centred type (kv4, kv3, kv2) stores a key as levels, times the key's step, plus the mean of its page: the centre.
// This turns the scores of the levels into those of the keys. BLOCK_N is one page. A key that is nearer to zero than to
// the centre is stored without it, and `centre_weights` is then 0 in place of 1.
NOINLINE void apply_k_centring(const Query *q, int n_rows, Centring centring, Centring next, float scores[][BLOCK_N]) {
    UNROLL
    for (int line = 0; line < CENTRED_PAGE_SIZE + PADDED_K; line += 32) {
        PREFETCH_L2(next.step + line);
    }
    NO_UNROLL
    for (int r = 0; r < n_rows; r++) {
        float16 products = 0;
#pragma unroll 8
        for (int i = 0; i < PADDED_K / 16; i++) {
            products = fma(q[r].floats[i], vload_half16(i, centring.centre), products);
        }
        const float centre_score = sum16(products);
        UNROLL
        for (int i = 0; i < BLOCK_N / 16; i++) {
            const float16 steps = vload_half16(i, centring.step);
            vstore16(fma(vload16(i, scores[r]), steps, centre_weights(steps) * centre_score), i, scores[r]);
        }
    }
}

#else
// A floating-point key's channels lie across the lanes, which are added up afterwards.
typedef struct {
    float16 floats[PADDED_K / 16];
} Query;

// Copies `q` times `factor`.
INLINE void load_query(Query *query, global const float *q, float factor) {
    NO_UNROLL
    for (int i = 0; i < PADDED_K / 16; i++) {
        query->floats[i] = vload16(i, q) * factor;
    }
}

// Adds neighbouring lanes of two vectors, as x86's haddps does.
INLINE float8 add_neighbours(float8 a, float8 b) {
    return (float8)(a.s02, b.s02, a.s46, b.s46) + (float8)(a.s13, b.s13, a.s57, b.s57);
}

// Returns the sum of the lanes of each of eight vectors.
INLINE float8 sum_each_of_eight(const float8 *x) {
    const float8 low = add_neighbours(add_neighbours(x[0], x[1]), add_neighbours(x[2], x[3]));
    const float8 high = add_neighbours(add_neighbours(x[4], x[5]), add_neighbours(x[6], x[7]));
    return (float8)(low.lo, high.lo) + (float8)(low.hi, high.hi);
}

INLINE void score_tile(const int tile_rows, const Query *q, global const uchar *keys, NextRows next, KeyRange valid,
                       float scores[][BLOCK_N]) {
    float8 partial[TILE_ROWS][BLOCK_N];
    if (valid.end - valid.first < BLOCK_N) {
        NO_UNROLL
        for (int j = 0; j < BLOCK_N; j++) {
            UNROLL
            for (int r = 0; r < tile_rows; r++) {
                partial[r][j] = 0;
            }
        }
    }
    NO_UNROLL
    for (int j = valid.first; j < valid.end; j++) {
        float16 qk[TILE_ROWS];
        UNROLL
        for (int r = 0; r < tile_rows; r++) {
            qk[r] = 0;
        }
#pragma unroll 8
        for (uint i = 0; i < PADDED_K / 16; i++) {
            if (i * 16 * k_BLOCK_BYTES % 64 == 0) {
                prefetch_line(next, K_ROW_BYTES, j * K_ROW_BYTES + i * 16 * k_BLOCK_BYTES);
            }
            const float16 k = k_dequantize16(keys + j * K_ROW_BYTES, i);
            UNROLL
            for (int r = 0; r < tile_rows; r++) {
                qk[r] = fma(q[r].floats[i], k, qk[r]);
            }
        }
        UNROLL
        for (int r = 0; r < tile_rows; r++) {
            partial[r][j] = qk[r].lo + qk[r].hi;
        }
    }
    NO_UNROLL
    for (int r = 0; r < tile_rows; r++) {
        NO_UNROLL
        for (int j = 0; j < BLOCK_N; j += 8) {
            vstore8(sum_each_of_eight(partial[r] + j), 0, scores[r] + j);
        }
    }
}

// Each tile reads the keys again, from L1. Widening them is part of the load, so there is no unpacking to share.
INLINE void score_tiles(const int tile_rows, const Query *q, int n_rows, global const uchar *keys, NextRows next,
                        KeyRange valid, float scores[][BLOCK_N]) {
    NO_UNROLL
    for (long first = 0; first < n_rows; first += tile_rows) {
        score_tile(tile_rows, q + first, keys, next, valid, scores + first);
    }
}
#endif

NOINLINE void compute_scores(const Query *q, int n_rows, global const uchar *keys, NextRows next, KeyRange valid,
                             float scores[][BLOCK_N]) {
    // Decode has a loop of its own if its tile is smaller, and for quantized keys, where its sums stay in registers.
    const bool decode_differs = DECODE_ROWS != TILE_ROWS || k_CODE_BITS;
    if (decode_differs && n_rows == DECODE_ROWS) {
        score_tiles(DECODE_ROWS, q, DECODE_ROWS, keys, next, valid, scores);
    } else {
        score_tiles(TILE_ROWS, q, n_rows, keys, next, valid, scores);
    }
}
