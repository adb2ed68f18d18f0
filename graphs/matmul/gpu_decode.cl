// Matmul for one token, or for choices that each have their own expert. It prepares its own input: see gates.cl.
// A work-group is GROUPS * LANES rows, a row to a lane, and its SHARES sub-groups take turns at chunks of the columns.
// A sub-group computes and quantizes the input's chunk in its registers, HELD neighbouring values to a lane, while
// the weights are on their way. A norm's factor multiplies the sums, so nothing has to wait for it.
#define EACH_GROUP UNROLL for (int g = 0; g < GROUPS; g++)
#define HELD (CHUNK / LANES)

typedef struct { global const float *x, *other; int function, width; } Input;

#if CODE_BITS
#define PARTS (32 / VALUES_PER_SCALE)
// As in operand.cl, `sums` are those of the values that the codes stand for: one for each part that has a bias.
typedef struct { int words[HELD / 4]; float scale, sums[HELD / 16]; } Held;

// Returns the sum of the squares of what it read.
INLINE float hold_chunk(Input input, int first, Held *held) {
    const int at = min(first + HELD * LANE, input.width - HELD);
    float4 values[HELD / 4], others[HELD / 4], squares = 0, peaks = 0;
#define EACH_FOUR UNROLL for (int i = 0; i < HELD / 4; i++)
    EACH_FOUR values[i] = vload4(i, input.x + at);
    if (input.function != IDENTITY) {
        EACH_FOUR others[i] = vload4(i, input.other + at);
        if (input.function == RMS_NORM) EACH_FOUR squares = fma(values[i], values[i], squares), values[i] *= others[i];
        else EACH_FOUR values[i] = gated(input.function, values[i], others[i]);
    }
    EACH_FOUR peaks = fmax(peaks, fabs(values[i]));
    const bool within = first + HELD * LANE < input.width;
    const float peak = cluster_max(fmax(fmax(peaks.x, peaks.y), fmax(peaks.z, peaks.w)), 32 / HELD), inverse = peak > 1e-30f ? 127 / peak : 0;
    held->scale = within ? peak * (1.0f / 127) : 0;
    int sums[HELD / 16] = {0};
    EACH_FOUR {
        held->words[i] = as_int(convert_char4(as_int4(fma(values[i], inverse, ROUNDING_MAGIC))));
        if (!SIGNED_CODES) sums[i / 4 % PARTS] = dot4(sums[i / 4 % PARTS], held->words[i], 0x01010101);
    }
    UNROLL for (int i = 0; i < HELD / 16; i++) held->sums[i] = cluster_sum(sums[i] * held->scale, MAX(VALUES_PER_SCALE / HELD, 1));
    return within ? squares.x + squares.y + squares.z + squares.w : 0;
}

// The part that starts at column `at` of the chunk. Reading a fixed lane is a way of addressing a register.
INLINE float multiply_part(block_t block, int at, const Held *held, float total) {
    const int run = at % BLOCK_SIZE / 32, part = at % 32 / 16;
    int sum = 0;
    UNROLL for (int i = 0; i < VALUES_PER_SCALE; i += 4)
        sum = dot4(sum, codes(block, run, (16 * part + i) / 4), sub_group_broadcast(held->words[(at + i) % HELD / 4], (at + i) / HELD));
    total = fma((float)sum, scale(block, run, part) * sub_group_broadcast(held->scale, at / HELD), total);
#if !SIGNED_CODES
    total = fma(bias(block, run, part), sub_group_broadcast(held->sums[at % HELD / 16], at / HELD), total);
#endif
    return total;
}

// Past the row's end, its last block meets inputs whose scale is zero.
INLINE float multiply_block(global const uchar *rows, int first, int at, int columns, const Held *held, float total) {
    RegisterBlock block;
    load_block(rows + (uint)min(first + at, columns - BLOCK_SIZE) / BLOCK_SIZE * GROUP_BLOCK_BYTES, &block);
    ON_GPU_REPEAT(i, BLOCK_SIZE / VALUES_PER_SCALE, total = multiply_part(&block, at + i * VALUES_PER_SCALE, held, total));
    return total;
}

INLINE float multiply_chunk(global const uchar *rows, int first, int columns, const Held *held, float total) {
    ON_GPU_REPEAT(i, CHUNK / BLOCK_SIZE, total = multiply_block(rows, first, i * BLOCK_SIZE, columns, held, total));
    return total;
}
#else
typedef struct { float4 values; } Held;

INLINE float hold_chunk(Input input, int first, Held *held) {
    float4 values = 0, others = 0;
    UNROLL for (int i = 0; i < HELD; i++) {
        const int at = first + HELD * LANE + i;
        if (at < input.width) values[i] = input.x[at];
        if (at < input.width && input.function != IDENTITY) others[i] = input.other[at];
    }
    held->values = input.function == IDENTITY ? values : input.function == RMS_NORM ? values * others : gated(input.function, values, others);
    return dot(values, values);
}

INLINE float multiply_eight(global const uchar *start, int at, const Held *held, float total) {
    const float8 weights = load_values(start + at * GROUP_BLOCK_BYTES);
    UNROLL for (int i = 0; i < 8; i++) total = fma(weights[i], sub_group_broadcast(held->values[i % HELD], (at + i) / HELD), total);
    return total;
}

INLINE float multiply_chunk(global const uchar *rows, int first, int columns, const Held *held, float total) {
    ON_GPU_REPEAT(i, CHUNK / 8, total = multiply_eight(rows + (uint)first * GROUP_BLOCK_BYTES, 8 * i, held, total));
    return total;
}
#endif

WORK_GROUP_SIZE(SHARES * LANES)
kernel void matmul_decode(PRODUCT_PARAMETERS, int x_stride, int width, int function, global const float *other, int other_stride,
                          float epsilon, int repeats) {
    local float shares[SHARES][GROUPS][LANES], shared_squares[SHARES];
    const int first = get_group_id(0) % n_tokens, row = get_group_id(0) / n_tokens * GROUPS * LANES;
    // An idle work-group goes through the barrier too: the CPU's compiler mishandles a return before it.
    const int slab_row = !ROUTED || IS_TOKEN(first) ? SLAB_ROW(row, first) : -1, end = IN_SLAB(slab_row) ? columns : 0;
    const size_t token = ROUTED ? first / repeats : first;
    const Input input = {(global const float *)operand + token * x_stride, other + token * other_stride, function, width};
    const uint group_bytes = columns / BLOCK_SIZE * GROUP_BLOCK_BYTES, chunk_bytes = CHUNK / BLOCK_SIZE * GROUP_BLOCK_BYTES;
    global const uchar *rows = weights + (size_t)((uint)slab_row / LANES) * group_bytes;
    float totals[GROUPS] = {0}, squares = 0;
    NO_UNROLL for (int at = SUB_GROUP * CHUNK; at < end; at += SHARES * CHUNK) {
        EACH_GROUP prefetch_lines(lines_of(rows + g * group_bytes, group_bytes), at / CHUNK * chunk_bytes / LINE, LINES_FOR(chunk_bytes));
        Held held;
        squares += hold_chunk(input, at, &held);
        ON_GPU_REPEAT(g, GROUPS, totals[g] = multiply_chunk(rows + g * group_bytes, at, columns, &held, totals[g]));
    }
    EACH_GROUP shares[SUB_GROUP][g][LANE] = totals[g];
    squares = sub_group_reduce_add(squares);
    if (LANE == 0) shared_squares[SUB_GROUP] = squares;
    BARRIER;
    if (!end || SUB_GROUP >= GROUPS) return;
    float total = squares = 0;
    UNROLL for (int share = 0; share < SHARES; share++) total += shares[share][SUB_GROUP][LANE], squares += shared_squares[share];
    put_sum(TARGET(row, slab_row, first), 0, LOCAL_ID, function == RMS_NORM ? total * rsqrt(squares / width + epsilon) : total);
}
