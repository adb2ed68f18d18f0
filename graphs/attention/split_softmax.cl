// Step 2 of split_xmx.cl: an online softmax, in base 2. A lane has one row and one tile of 16 keys, so a row is a
// cluster of TILES neighbouring lanes.
//
// A centred cache type (kv4, kv3, kv2) stores a key as `levels * step + centre`, where the centre is its page's mean,
// and XMX multiplies only the levels. This step adds Q times K's centre to the scores. It also multiplies each weight
// by V's step, and sums the weights that V's centre gets.
//
// Constants from Python:
//   V_IS_HALF              whether V is FP16
//   HAS_SOFTCAP, HAS_BIAS  whether scores have a softcap, and whether they have a bias or ALiBi

// Step 1 leaves these lines for this step, each with a float for every key. The products of the rows come first.
// A centred type adds whether the key's K and V are relative to their centres, as 1 or 0, and V's step.
#define K_HAS_CENTRE_LINE GROUP_ROWS
#define V_HAS_CENTRE_LINE (GROUP_ROWS + 1)
#define V_STEP_LINE (GROUP_ROWS + 2)
// The last lines have K's centre. The tiles of a page take turns to hold 16 of its channels, in place of their keys.
#define FIRST_CENTRE_LINE (GROUP_ROWS + 3)
#define CENTRE_LINES (k_CENTRED && !SPARSE ? (PADDED_K + CENTRED_PAGE_SIZE - 1) / CENTRED_PAGE_SIZE : 0)
#define N_LINES (IS_CENTRED ? FIRST_CENTRE_LINE + MAX(CENTRE_LINES, 1) : GROUP_ROWS)
// The paddings put neighbouring lanes' values in different banks of local memory.
#define LINES_PITCH (N_LINES * LANES + 4)
#define WEIGHTS_PITCH (BLOCK_N + 8)
// A weight is one FP16 number, or against a BF16 V the sum of two BF16 numbers.
#define V_IS_BF16 (!v_CODE_BITS && !V_IS_HALF)
#define WEIGHT_PARTS (V_IS_BF16 ? 2 : 1)

typedef struct {
    float of_keys[BLOCK_N / LANES][LINES_PITCH] ALIGNED;  // For LANES keys, these are [line][key].
} Lines;

// What this step leaves for step 3.
typedef struct {
    ushort of_keys[WEIGHT_PARTS][GROUP_ROWS][WEIGHTS_PITCH] ALIGNED;
    float of_centres[GROUP_ROWS][v_CENTRED && !SPARSE ? TILES + 4 : 1] ALIGNED;
    float rescale[GROUP_ROWS];  // This multiplies the sums of the earlier blocks.
} Weights;

// A lane's row and its softmax state. The `row_sum`s of its cluster are added up at the end.
typedef struct {
    int index;  // The row's number in its row group.
    int query;
    int head;
    global const float *q;
    KeyRange visible;
    float q_factor;      // This power of two turns a product into a score in base 2.
    float centre_scale;  // This turns `q` times a centre into a product.
    float row_max;
    float row_sum;
} Row;

INLINE float16 load_line(local const Lines *lines, int line, int tile) {
    local const float *first = lines->of_keys[16 / LANES * tile] + LANES * line;
    return LANES == 16 ? vload16(0, first) : (float16)(vload8(0, first), vload8(0, first + LINES_PITCH));
}

// Returns the first of the 16 channels that a tile has in centre line `n`. The last line may reach past the head.
INLINE int centre_channel(int tile, int n) {
    return CENTRED_PAGE_SIZE * n + 16 * (tile & (TILES_IN_CENTRED_PAGE - 1));
}

INLINE bool is_in_head(int channel) {
    return PADDED_K % CENTRED_PAGE_SIZE == 0 || channel < PADDED_K;
}

// Returns `q` times the centre of the page in which `tile` lies.
INLINE float times_centre(global const float *q, local const Lines *lines, int tile, int zero) {
    float sum = 0;
    NO_UNROLL
    for (int n = CENTRE_LINES > 1 ? zero : 0; n < CENTRE_LINES; n++) {
        if (is_in_head(centre_channel(tile, n))) {
            const float16 queries = vload16(0, q + (uint)centre_channel(tile, n));
            const float16 centre = load_line(lines, FIRST_CENTRE_LINE + n, tile);
            REPEAT(i, 16, sum = fma(queries[i], centre[i], sum));
        }
    }
    return cluster_sum(sum, TILES_IN_CENTRED_PAGE);
}

// Cuts 16 floats to BF16, and packs two into each word.
INLINE int8 to_bf16(float16 x) {
    return as_int8(bitselect(as_uint16(x).even >> 16, as_uint16(x).odd, (uint8)BF16_BITS));
}

// Returns what to subtract from scores so that the largest weight is 2^exponent. From a huge score, that subtraction
// may round to more than FP16 has room for, so it is left alone.
INLINE float lowered_max(float max_score, int exponent) {
    const float lowered = max_score - exponent;
    return max_score - lowered > exponent + 1 ? max_score : lowered;
}

// Turns the block's products into weights. `v_exponent` scales V's steps, if it is centred, into FP16's range.
INLINE void softmax_step(Row *row, ScoreRules rules, Segment segment, KeyBlock block, int v_exponent, int zero,
                         local const Lines *lines, local Weights *weights) {
    const int tile = (LANE + zero) & (TILES - 1);
    const int index = row->index + zero;
    const int first_key = block.start + 16 * tile;
#if k_CENTRED && SPARSE
    const float16 centre_product = times_centres(block, index, tile);
#else
    const float centre_product = k_CENTRED ? times_centre(row->q, lines, tile, zero) * row->centre_scale : 0;
#endif
    float16 x = load_line(lines, index, tile);
    if (k_CENTRED) {
        x = fma(load_line(lines, K_HAS_CENTRE_LINE, tile), centre_product, x);
    }
    // A score is x * factor. Only a softcap or a bias needs that multiplied out.
    const float factor = HAS_SOFTCAP || HAS_BIAS ? 1 : row->q_factor;
    if (HAS_SOFTCAP || HAS_BIAS) {
        x *= row->q_factor;
    }
    if (HAS_SOFTCAP) {
        // All 16 at once would take too many registers.
        REPEAT(i, 16, {
            const float capped = softcap8(x[i], rules.softcap * LOG2_E).s0;
            x[i] = SPARSE && x[i] == -INFINITY ? -INFINITY : capped;
        });
    }
    // Bit i says whether key i of the tile is visible.
    const uint before_first = (1u << clamp(row->visible.first - first_key, 0, 16)) - 1;
    const uint before_end = (1u << clamp(row->visible.end - first_key, 0, 16)) - 1;
    const uint visible = before_end & ~before_first;
    REPEAT(i, 16, {
        const bool is_visible = visible & (1u << i);
        if (HAS_BIAS && is_visible) {
            x[i] += LOG2_E * score_bias(rules, segment, row->query, row->head, biased_key(block, first_key + i));
        }
        x[i] = is_visible ? x[i] : -INFINITY;
    });

    float lane_max = x[0];
    REPEAT(i, 16, lane_max = i ? fmax(lane_max, x[i]) : lane_max);
    // The largest FP16 weight is about 2^14, which keeps small ones clear of the denormals.
    const float block_max = lowered_max(max_over_tiles(lane_max) * factor, v_CENTRED ? v_exponent : 14);
    const float new_max = fmax(row->row_max, block_max);
    const float rescale = native_exp2(row->row_max - new_max);
    float16 p = native_exp2(fma(x, factor, -new_max));
    row->row_max = new_max;
    row->row_sum = fma(row->row_sum, rescale, sum16(p));
    if (tile == 0) {
        weights->rescale[index] = rescale;
    }
    if (v_CENTRED) {
        const float16 has_centre = load_line(lines, V_HAS_CENTRE_LINE, tile);
#if v_CENTRED && SPARSE
        weigh_centres(block, index, tile, p, has_centre);
#else
        float of_centre = 0;
        REPEAT(i, 16, of_centre = fma(p[i], has_centre[i], of_centre));
        weights->of_centres[index][tile] = of_centre;
#endif
        const float16 steps = load_line(lines, V_STEP_LINE, tile);
        REPEAT(i, 16, p[i] *= steps[i]);
    }
#if V_IS_BF16
    const float16 high = as_float16(as_uint16(p) & BF16_BITS);
    vstore8(to_bf16(high), tile, (local int *)weights->of_keys[0][index]);
    vstore8(to_bf16(p - high), tile, (local int *)weights->of_keys[1][index]);
#else
    vstore8(to_halves(p), tile, (local int *)weights->of_keys[0][index]);
#endif
}
