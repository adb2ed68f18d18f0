// Takes the best blocks of one row on a CPU, exactly and without sorting. batch.cl describes the parameters.
//
// 1. The scores are folded into twice as many column maxima as the budget. At least `budget` scores reach the
//    budget-th largest of those, and seldom half as many again.
// 2. The scores that reach that bound are copied out, as candidates. If there are too many, all scores stay candidates.
// 3. Bisection finds the cutoff among the candidates, and one more pass writes their blocks in order.
//
// Every array here is padded with -1, which is below all scores, to a multiple of SCORE_STEP.
#define MAX_COLUMNS 4096
#define MAX_CANDIDATES 4096
#define VECTORS_PER_STEP (SCORE_STEP / LANES)

#if X86
int movmskps(float8) __asm("llvm.x86.avx.movmsk.ps.256");
#else
INLINE int movmskps(float8 values) {
    const int8 bits = (as_int8(values) >> 31) & ((int8)1 << IOTA16.lo);
    const int4 four = bits.lo | bits.hi;
    return four.x | four.y | four.z | four.w;
}
#endif

// A CPU has one address space, so the same functions serve the scores and the arrays on the stack.
#define ON_STACK(array) ((global int *)(size_t)(array))

INLINE void pad(global int *values, int count) {
    NO_UNROLL
    for (int i = count; i % SCORE_STEP; i++) {
        values[i] = -1;
    }
}

INLINE int count_reaching(global const int *values, int count, int bound) {
    vint n_below[VECTORS_PER_STEP] = {0};
    NO_UNROLL
    for (int first = 0; first < count; first += SCORE_STEP) {
        UNROLL
        for (int i = 0; i < VECTORS_PER_STEP; i++) {
            n_below[i] -= load_lanes(values + first + i * LANES) < bound;
        }
    }
    UNROLL
    for (int i = 1; i < VECTORS_PER_STEP; i++) {
        n_below[0] += n_below[i];
    }
    return ROUND_UP(count, SCORE_STEP) - __builtin_reduce_add(n_below[0]);
}

// Returns a bit for each of SCORE_STEP values, which is set if the value reaches the bound.
INLINE ulong bits_reaching(global const int *values, int bound) {
    ulong bits = 0;
    UNROLL
    for (int i = 0; i < SCORE_STEP / 8; i++) {
        bits |= (ulong)movmskps(as_float8(vload8(i, values) >= bound)) << 8 * i;
    }
    return bits;
}

// Finds the cutoff of the `budget` largest values. At least that many must reach `low`.
NOINLINE Cutoff find_cutoff(global const int *values, int count, int budget, int low) {
    vint maxima = 0;
    NO_UNROLL
    for (int first = 0; first < count; first += LANES) {
        maxima = max(maxima, load_lanes(values + first));
    }
    Cutoff cutoff = {low, __builtin_reduce_max(maxima), budget};
    NO_UNROLL
    while (cutoff.low < cutoff.high) {
        const int middle = cutoff.high - (cutoff.high - cutoff.low) / 2;
        const int n_reaching = count_reaching(values, count, middle);
        if (n_reaching < budget) {
            cutoff.high = middle - 1;
            cutoff.n_within = budget - n_reaching;
        } else {
            cutoff.low = middle;
        }
        if (n_reaching == budget) {
            break;
        }
    }
    return cutoff;
}

// Returns a bound that at least `budget` scores reach.
NOINLINE int find_bound(global const int *scores, int count, int budget) {
    int maxima[MAX_COLUMNS] ALIGNED;
    const int n_columns = min(ROUND_UP(2 * budget, SCORE_STEP), MAX_COLUMNS);
    if (count < n_columns || n_columns < budget) {
        return 0;
    }
    NO_UNROLL
    for (int column = 0; column < n_columns; column += LANES) {
        store_lanes(load_lanes(scores + column), maxima + column);
    }
    NO_UNROLL
    for (int first = n_columns; first < count; first += n_columns) {
        const int end = min(n_columns, count - first);
        NO_UNROLL
        for (int column = 0; column < end; column += LANES) {
            store_lanes(max(load_lanes(maxima + column), load_lanes(scores + first + column)), maxima + column);
        }
    }
    return find_cutoff(ON_STACK(maxima), n_columns, budget, 0).low;
}

// Lists the blocks whose scores reach `bound`, and returns their number. It gives up with 0 if they do not fit.
NOINLINE int list_candidates(global const int *scores, int count, int bound, int *blocks) {
    int n_listed = 0;
    NO_UNROLL
    for (int first = 0; first < count; first += SCORE_STEP) {
        if (n_listed > MAX_CANDIDATES - SCORE_STEP) {
            return 0;
        }
        ulong bits = bits_reaching(scores + first, bound);
        const int end = n_listed + __builtin_popcountl(bits);
        // Writing four at a time, needed or not, makes this loop's branch predictable.
        NO_UNROLL
        do {
            UNROLL
            for (int i = 0; i < 4; i++) {
                blocks[n_listed++] = first + __builtin_ctzl(bits | 1ul << 63);
                bits &= bits - 1;
            }
        } while (bits);
        n_listed = end;
    }
    return n_listed;
}

// Writes the places of the `budget` largest values, in ascending order.
NOINLINE void write_best(global const int *values, int count, int budget, int bound, global int *best) {
    Cutoff cutoff = find_cutoff(values, count, budget, bound);
    int n_written = 0;
    NO_UNROLL
    for (int first = 0; n_written < budget; first += SCORE_STEP) {
        const int lowest = cutoff.n_within ? cutoff.low : cutoff.high + 1;
        NO_UNROLL
        for (ulong bits = bits_reaching(values + first, lowest); bits && n_written < budget; bits &= bits - 1) {
            const int place = first + __builtin_ctzl(bits);
            const int is_above = values[place] > cutoff.high;
            const int is_taken_within = !is_above & (cutoff.n_within > 0);
            best[n_written] = place;
            n_written += is_above | is_taken_within;
            cutoff.n_within -= is_taken_within;
        }
    }
}

TASK void top_blocks(int task, CHUNK_PARAMETERS, global int *table) {
    const int row = first_row + task;
    const int length = length_at(run_from(segments, n_segments, row, row + 1), row);
    const int n_finished = length >> block_shift;
    global int *best = table + (size_t)row * (budget + 1);
    best[budget] = open_block(length, block_shift);
    if (n_finished <= budget) {
        for (int i = 0; i < budget; i++) {
            best[i] = i < n_finished ? i : -1;
        }
        return;
    }

    global int *row_scores = (global int *)scores + (size_t)task * scores_stride;
    pad(row_scores, n_finished);
    const int bound = find_bound(row_scores, n_finished, budget);
    int blocks[MAX_CANDIDATES];
    const int n_candidates = list_candidates(row_scores, n_finished, bound, blocks);
    if (!n_candidates) {
        write_best(row_scores, n_finished, budget, bound, best);
        return;
    }
    int candidates[MAX_CANDIDATES] ALIGNED;
    NO_UNROLL
    for (int i = 0; i < n_candidates; i++) {
        candidates[i] = row_scores[blocks[i]];
    }
    pad(ON_STACK(candidates), n_candidates);
    write_best(ON_STACK(candidates), n_candidates, budget, bound, best);
    NO_UNROLL
    for (int i = 0; i < budget; i++) {
        best[i] = blocks[best[i]];
    }
}
