// Scores blocks on a CPU. A task takes one split of the blocks for one group of rows (see batch.cl).
//
// It transposes a tile of GROUPS * LANES keys into L1, with a block in each lane, and passes its rows over that. The
// inner loop keeps GROUPS vectors of sums for each of four heads, and broadcasts one word of a head at a time. So the
// sum over heads needs no shuffle, and a row's scores come out side by side, in decode as in prefill.
//
// Constants from Python: GROUPS.
#define TILE_BLOCKS (GROUPS * LANES)
#define WORDS (8 * SLICES)
#define LINES_PER_KEY ((INDEX_KEY_BYTES + 63) / 64)

#if !INDEX_QUANTIZED
typedef vfloat sum_t;
#define KEY_OFFSET 0

INLINE sum_t add_products(sum_t sum, vint keys, vint query) {
    return fma(AS(vfloat, keys), AS(vfloat, query), sum);
}
#elif AVX2
typedef vint sum_t;
#define KEY_OFFSET 0
#if LANES == 8
vchar vpsignb(vchar, vchar) __asm("llvm.x86.avx2.psign.b");
#else
#define vpsignb(x, signs) ((signs) < (char)0 ? -(x) : (x))
#endif

// vpmaddubsw would saturate on keys of up to 255. So it gets their magnitudes, and the query gets their signs.
INLINE sum_t add_products(sum_t sum, vint keys, vint query) {
    const vint magnitudes = AS(vint, __builtin_elementwise_abs(AS(vchar, keys)));
    const vint with_signs = AS(vint, vpsignb(AS(vchar, query), AS(vchar, keys)));
    return sum + widen_byte_pairs(multiply_byte_pairs(magnitudes, with_signs));
}
#else
typedef vint sum_t;
#define KEY_OFFSET 0x80808080u
#define add_products dot_bytes
#endif

typedef struct {
    vint words[WORDS][GROUPS];
    float scales[TILE_BLOCKS];
} KeyTile;

INLINE void find_keys(BlockKeys sequence, int first_block, global const uchar **keys) {
    NO_UNROLL
    for (int i = 0; i < TILE_BLOCKS; i++) {
        keys[i] = key_of_block(sequence, first_block + i);
    }
}

// Fills a vector with four words from each of the keys `first`, `first` + 4, and so on.
INLINE vuint load_every_fourth_key(global const uchar **keys, int first, int word) {
#define FOUR_WORDS(key) vload4(0, (global const uint *)keys[key] + word)
#if LANES == 16
    return (vuint)(FOUR_WORDS(first), FOUR_WORDS(first + 4), FOUR_WORDS(first + 8), FOUR_WORDS(first + 12));
#else
    return (vuint)(FOUR_WORDS(first), FOUR_WORDS(first + 4));
#endif
}

// Transposes four vectors of four words within each 128-bit part.
INLINE void transpose_fours(vuint *rows) {
    vuint mixed[4];
    UNROLL
    for (int i = 0; i < 2; i++) {
        mixed[i] = SHUFFLE_EACH_128(rows[i], rows[i + 2], LOW_WORDS, 4);
        mixed[i + 2] = SHUFFLE_EACH_128(rows[i], rows[i + 2], HIGH_WORDS, 4);
    }
    UNROLL
    for (int i = 0; i < 4; i += 2) {
        rows[i] = SHUFFLE_EACH_128(mixed[i], mixed[i + 1], LOW_WORDS, 4);
        rows[i + 1] = SHUFFLE_EACH_128(mixed[i], mixed[i + 1], HIGH_WORDS, 4);
    }
}

// Fetches one of `n_shares` shares of half a tile's keys. In decode, memory is the limit. So half of the next tile is
// fetched while this one is transposed, and half while it is scored. Bursts of prefetches reach half of that speed.
INLINE void prefetch_half(global const uchar **keys, uint share, const int n_shares) {
    const uint n_lines = TILE_BLOCKS / 2 * LINES_PER_KEY;
    const int lines_per_share = (n_lines + n_shares - 1) / n_shares;
    UNROLL
    for (int i = 0; i < lines_per_share; i++) {
        const uint line = min(share * lines_per_share + i, n_lines - 1);
        PREFETCH_L2(keys[line / LINES_PER_KEY] + line % LINES_PER_KEY * 64);
    }
}

NOINLINE void load_tile(global const uchar **keys, KeyTile *tile, global const uchar **next) {
    NO_UNROLL
    for (int group = 0; group < GROUPS; group++) {
        NO_UNROLL
        for (int word = 0; word < WORDS; word += 4) {
            prefetch_half(next, (group * WORDS + word) / 4, GROUPS * WORDS / 4);
            vuint rows[4];
            UNROLL
            for (int i = 0; i < 4; i++) {
                rows[i] = load_every_fourth_key(keys + group * LANES, i, word) ^ KEY_OFFSET;
            }
            transpose_fours(rows);
            UNROLL
            for (int i = 0; i < 4; i++) {
                tile->words[word + i][group] = AS(vint, rows[i]);
            }
        }
    }
    NO_UNROLL
    for (int i = 0; i < TILE_BLOCKS; i++) {
        tile->scales[i] = scale_of_key(keys[i]);
    }
}

// Writes one row's scores for a tile. With `prefetches`, it also fetches the second half of the `next` tile.
INLINE void score_row(const KeyTile *keys, global const QueryTile *tiles, int row, global float *scores,
                      const bool prefetches, global const uchar **next) {
    const int n_turns = ROUND_UP(HEADS, 4) / 4 * WORDS;
    vfloat totals[GROUPS] = {0};
    NO_UNROLL
    for (int head = 0; head < HEADS; head += 4) {
        const uint number = row * PADDED_HEADS + head;
        global const QueryTile *queries = tiles + number / 8;
        const long place = number % 8;
        sum_t sums[4 * GROUPS];
        UNROLL
        for (int i = 0; i < 4 * GROUPS; i++) {
            sums[i] = KEY_OFFSET ? queries->starts[place + i / GROUPS] : 0;
        }
        NO_UNROLL
        for (long slice = 0; slice < SLICES; slice++) {
            NO_UNROLL
            for (long word = 0; word < 8; word++) {
                if (prefetches) {
                    prefetch_half(next + TILE_BLOCKS / 2, head / 4 * WORDS + 8 * slice + word, n_turns);
                }
                UNROLL
                for (int i = 0; i < 4 * GROUPS; i++) {
                    const vint query = queries->words[slice][place + i / GROUPS][word];
                    sums[i] = add_products(sums[i], keys->words[8 * slice + word][i % GROUPS], query);
                }
            }
        }
        UNROLL
        for (int i = 0; i < 4 * GROUPS; i++) {
            const vfloat positive = TO_FLOATS(MAX(sums[i], (sum_t)0));
            totals[i % GROUPS] = fma(positive, queries->scales[place + i / GROUPS], totals[i % GROUPS]);
        }
    }
    UNROLL
    for (int group = 0; group < GROUPS; group++) {
        store_lanes(fabs(totals[group] * load_lanes(keys->scales + group * LANES)), scores + group * LANES);
    }
}

TASK void index_scan(int task, CHUNK_PARAMETERS, SCAN_PARAMETERS) {
    const int group_start = first_row + task / n_splits * task_rows;
    const int group_end = min(group_start + task_rows, end_row);
    const int first_block = task % n_splits * TILE_BLOCKS;
    const int step = n_splits * TILE_BLOCKS;
    global const QueryTile *queries = (global const QueryTile *)tiles;
    global const uchar *addresses[2][TILE_BLOCKS];
    global const uchar **next = addresses[0];
    global const uchar **spare = addresses[1];
    KeyTile tile;
    NO_UNROLL
    for (int run_start = group_start; run_start < group_end;) {
        const RowRun run = run_from(segments, n_segments, run_start, group_end);
        const int n_blocks = blocks_to_score(run, block_shift, budget);
        const BlockKeys sequence = {keys, pages + run.pages_offset, page_bytes, page_shift, n_blocks};
        if (first_block < n_blocks) {
            find_keys(sequence, first_block, next);
        }
        NO_UNROLL
        for (int block = first_block; block < n_blocks; block += step) {
            global const uchar **current = next;
            next = spare;
            spare = current;
            find_keys(sequence, block + step, next);
            load_tile(current, &tile, next);
            global float *out = scores + (size_t)(run_start - first_row) * scores_stride + block;
            score_row(&tile, queries, run_start, out, true, next);
            NO_UNROLL
            for (int row = run_start + 1; row < run.end_row; row++) {
                out += scores_stride;
                score_row(&tile, queries, row, out, false, next);
            }
        }
        run_start = run.end_row;
    }
}
