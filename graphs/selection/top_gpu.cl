// Takes the best blocks of one row in a work-group, exactly and without sorting. batch.cl describes the parameters.
//
// 1. Each work-item finds the largest of its scores. As many scores as there are work-items reach the least of those,
//    so most of the others need not be counted.
// 2. A histogram with a bin for each work-item narrows the range that holds the cutoff. Two rounds usually find it.
// 3. Each work-item counts the best among some neighbouring blocks, and writes them after those of the items before it.
//
// Constants from Python: GROUP_ITEMS, a power of two.
#define N_SUB_GROUPS (GROUP_ITEMS / LANES)

// Loads eight scores. Those from `count` on become -1, which is below all scores.
INLINE int8 load_scores(global const int *scores, int first, int count) {
    return select((int8)-1, *(global const int8 *)(scores + first), IOTA16.lo < count - first);
}

INLINE int count_true(int8 conditions) {
    const int4 four = conditions.lo + conditions.hi;
    return -(four.x + four.y + four.z + four.w);
}

// These two combine a value from each work-item. `shared` has an int for each sub-group.
INLINE int group_max(int value, local int *shared) {
    value = sub_group_reduce_max(value);
    BARRIER;
    if (LANE == 0) {
        shared[SUB_GROUP] = value;
    }
    BARRIER;
    UNROLL
    for (int first = 0; first < N_SUB_GROUPS; first += LANES) {
        value = max(value, shared[first + LANE]);
    }
    return sub_group_reduce_max(value);
}

INLINE int sum_of_earlier_items(int value, local int *shared) {
    const int within_sub_group = sub_group_scan_exclusive_add(value);
    BARRIER;
    if (LANE == LANES - 1) {
        shared[SUB_GROUP] = within_sub_group + value;
    }
    BARRIER;
    int earlier = 0;
    UNROLL
    for (int first = 0; first < N_SUB_GROUPS; first += LANES) {
        earlier += first + LANE < SUB_GROUP ? shared[first + LANE] : 0;
    }
    return within_sub_group + sub_group_reduce_add(earlier);
}

INLINE Cutoff first_cutoff(global const int *scores, int count, int budget, local int *shared) {
    int8 maxima = -1;
    NO_UNROLL
    for (int first = 8 * LOCAL_ID; first < count; first += 8 * GROUP_ITEMS) {
        maxima = max(maxima, load_scores(scores, first, count));
    }
    const int4 four = max(maxima.lo, maxima.hi);
    const int largest = max(max(four.x, four.y), max(four.z, four.w));
    const int least = -group_max(-largest, shared);
    return (Cutoff){budget <= GROUP_ITEMS ? max(least, 0) : 0, group_max(largest, shared), budget};
}

// The bin of the histogram in which the cutoff lies, and the numbers of scores in it and in the bins above it.
typedef struct {
    int number;
    int n_within;
    int n_above;
} Bin;

INLINE Cutoff narrow(Cutoff cutoff, global const int *scores, int count, local int *histogram, local Bin *found,
                     local int *shared) {
    NO_UNROLL
    while (cutoff.low < cutoff.high) {
        const uint width = cutoff.high - cutoff.low;
        const int shift = max((int)clz((uint)GROUP_ITEMS - 1) - (int)clz(width), 0);
        // The first work-item has the highest bin.
        const int own_bin = GROUP_ITEMS - 1 - LOCAL_ID;
        histogram[own_bin] = 0;
        BARRIER;
        NO_UNROLL
        for (int first = 8 * LOCAL_ID; first < count; first += 8 * GROUP_ITEMS) {
            const uint8 offsets = as_uint8(load_scores(scores, first, count)) - (uint)cutoff.low;
            ON_GPU_REPEAT(i, 8, {
                if (offsets[i % 8] <= width) {
                    atomic_inc(histogram + (offsets[i % 8] >> shift));
                }
            });
        }
        BARRIER;
        const int n_within = histogram[own_bin];
        const int n_above = sum_of_earlier_items(n_within, shared);
        if (n_above < cutoff.n_within && cutoff.n_within <= n_above + n_within) {
            *found = (Bin){own_bin, n_within, n_above};
        }
        BARRIER;
        const Bin bin = *found;
        cutoff.low += bin.number << shift;
        cutoff.high = cutoff.low + min(cutoff.high - cutoff.low, (1 << shift) - 1);
        cutoff.n_within -= bin.n_above;
        if (cutoff.n_within == bin.n_within) {
            break;
        }
    }
    return cutoff;
}

INLINE void write_best(Cutoff cutoff, global const int *scores, int count, global int *best, local int *shared) {
    const int share = ROUND_UP((count + GROUP_ITEMS - 1) / GROUP_ITEMS, 8);
    const int start = LOCAL_ID * share;
    const int end = min(start + share, count);
    int n_above = 0;
    int n_reaching = 0;
    NO_UNROLL
    for (int first = start; first < end; first += 8) {
        const int8 values = load_scores(scores, first, count);
        n_above += count_true(values > cutoff.high);
        n_reaching += count_true(values >= cutoff.low);
    }
    const int n_earlier_within = min(sum_of_earlier_items(n_reaching - n_above, shared), cutoff.n_within);
    int n_written = sum_of_earlier_items(n_above, shared) + n_earlier_within;
    int n_left_within = cutoff.n_within - n_earlier_within;
    NO_UNROLL
    for (int first = start; first < end; first += 8) {
        const int8 values = load_scores(scores, first, count);
        ON_GPU_REPEAT(i, 8, {
            if (values[i % 8] >= cutoff.low && (values[i % 8] > cutoff.high || n_left_within-- > 0)) {
                best[n_written++] = first + i;
            }
        });
    }
}

WORK_GROUP_SIZE(GROUP_ITEMS)
kernel void top_blocks_gpu(CHUNK_PARAMETERS, global int *table) {
    local int histogram[GROUP_ITEMS];
    local int shared[N_SUB_GROUPS];
    local Bin found;
    const int row = first_row + get_group_id(0);
    const int length = length_at(run_from(segments, n_segments, row, row + 1), row);
    const int n_finished = length >> block_shift;
    global int *best = table + (size_t)row * (budget + 1);
    if (LOCAL_ID == 0) {
        best[budget] = open_block(length, block_shift);
    }
    if (n_finished <= budget) {
        NO_UNROLL
        for (int i = LOCAL_ID; i < budget; i += GROUP_ITEMS) {
            best[i] = i < n_finished ? i : -1;
        }
        return;
    }
    global const int *row_scores = (global const int *)scores + get_group_id(0) * scores_stride;
    Cutoff cutoff = first_cutoff(row_scores, n_finished, budget, shared);
    cutoff = narrow(cutoff, row_scores, n_finished, histogram, &found, shared);
    write_best(cutoff, row_scores, n_finished, best, shared);
}
