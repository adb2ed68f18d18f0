// The routing kernels of a mixture of experts (MoE). In order:
//   weigh_experts  turns router logits into weights, for routers that do so before they select
//   select_top_k   picks each token's `n_used` experts and their weights
//   count_choices, sum_counts, place_experts and place_choices  sort those by expert, for the experts' matmuls
//   combine        or combine_bf16 sums each token's results by their weights
//
// Constants from Python: CHUNK (the choices that the sort counts together) and GROUPED_TILE.
//
// A choice is one expert of one token: choice `token * n_used + j` is the token's j-th best. The matmuls read one
// expert's inputs from consecutive rows, so each choice gets a sorted row. These are the tables:
//   expert_ids[choice]      its expert
//   expert_weights[choice]  the weight of its result
//   sorted_rows[choice]     its sorted row
//   sorted_choices[row]     the choice in that sorted row, or -1 for padding
//   expert_ranges[i]        two ints: the first sorted row and the number of rows of the i-th expert that has any.
//                           Ranges of length 0 follow those
//   tiles[i]                three ints: the expert, the first sorted row and the number of rows of the grouped matmul's
//                           i-th tile, which has up to GROUPED_TILE rows. Tiles of length 0 follow the real ones
#define ROUTES_PARAMETERS                                                                                      \
    global int *expert_ids, global float *expert_weights, global int *sorted_rows, global int *sorted_choices, \
        global int *expert_ranges, global int *tiles

// In `weigh_experts`, the THREADS_PER_ROW tasks of a token take its experts in turn. So none reads what another wrote.
// This returns the task's first expert from `start` on.
INLINE int first_own_expert(int start) {
    return start + ((THREAD_IN_ROW - start) & (THREADS_PER_ROW - 1));
}

// A group of experts scores the sum of its two best under a sigmoid (DeepSeek V3), and its best under a softmax (V2).
INLINE float group_score(global const float *scores, int start, int group_size, int sigmoid) {
    float own_best = -INFINITY;
    float own_second = -INFINITY;
    NO_UNROLL
    for (int i = first_own_expert(start); i < start + group_size; i += THREADS_PER_ROW) {
        own_second = MAX(own_second, MIN(own_best, scores[i]));
        own_best = MAX(own_best, scores[i]);
    }
    const float best = row_reduce_max(own_best);
    const bool is_tied = row_reduce_sum(own_best == best ? 1.0f : 0.0f) > 1;
    const float second = row_reduce_max(own_best == best && !is_tied ? own_second : own_best);
    return sigmoid && group_size > 1 ? best + second : best;
}

// Sets the scores of the worst group that is still in the running to minus infinity. Of equal groups, the last goes.
INLINE void drop_worst_group(global float *scores, int n_groups, int group_size, int sigmoid) {
    float lowest = INFINITY;
    int worst_start = 0;
    NO_UNROLL
    for (int start = 0; start < n_groups * group_size; start += group_size) {
        const float score = group_score(scores, start, group_size, sigmoid);
        if (score > -INFINITY && score <= lowest) {
            lowest = score;
            worst_start = start;
        }
    }
    NO_UNROLL
    for (int i = first_own_expert(worst_start); i < worst_start + group_size; i += THREADS_PER_ROW) {
        scores[i] = -INFINITY;
    }
}

// THREADS_PER_ROW tasks share a token: a sub-group on a GPU, and one task on a CPU. `weights` gets the sigmoid or the
// softmax of its logits. `scores`, by which the experts will be selected, gets the weights plus `biases`, or minus
// infinity outside the best `n_groups_used` groups.
TASK void weigh_experts(int task, global const float *logits, int logits_stride, int n_experts, int sigmoid,
                        int has_biases, global const float *biases, int n_groups, int n_groups_used,
                        global float *scores, global float *weights, int stride) {
    const size_t token = task / THREADS_PER_ROW;
    logits += token * logits_stride;
    scores += token * stride;
    weights += token * stride;
    float row_max = -INFINITY;
    float row_sum = 0;
    if (!sigmoid) {
        NO_UNROLL
        for (int i = THREAD_IN_ROW; i < n_experts; i += THREADS_PER_ROW) {
            row_max = MAX(row_max, logits[i]);
        }
        row_max = row_reduce_max(row_max);
        NO_UNROLL
        for (int i = THREAD_IN_ROW; i < n_experts; i += THREADS_PER_ROW) {
            row_sum += exp(logits[i] - row_max);
        }
        row_sum = row_reduce_sum(row_sum);
    }
    NO_UNROLL
    for (int i = THREAD_IN_ROW; i < n_experts; i += THREADS_PER_ROW) {
        const float weight = sigmoid ? 1 / (1 + exp(-logits[i])) : exp(logits[i] - row_max) / row_sum;
        weights[i] = weight;
        scores[i] = has_biases ? weight + biases[i] : weight;
    }
    const int group_size = n_experts / n_groups;
    NO_UNROLL
    for (int n_left = n_groups; n_left > n_groups_used; n_left--) {
        drop_worst_group(scores, n_groups, group_size, sigmoid);
    }
}

// Returns the scores of the 16 experts from `first` on, with minus infinity for those that were selected already.
// Experts are selected by falling score, and of equal scores the lower number first. So no list is needed: the selected
// ones are those up to `last_expert` in that order. Rows are padded, so a whole vector can be read.
INLINE float16 unselected_scores(global const float *scores, int first, int n_experts, float last_score,
                                 int last_expert) {
    const float16 values = vload16(0, scores + first);
    const int16 experts = first + IOTA16;
    const int16 comes_later = values < last_score || (values == last_score && experts > last_expert);
    return experts < n_experts && comes_later ? values : (float16)-INFINITY;
}

// THREADS_PER_ROW tasks share a token: a sub-group on a GPU, and one task on a CPU. They scan its scores once for each
// expert that they select. An expert's weight comes from `weights`, or else from a softmax over the selected scores.
// Unless the choices `will_be_sorted`, each stays in its own row, and is a range of its own.
TASK void select_top_k(int task, global const float *scores, int stride, int n_experts, int n_used, int will_be_sorted,
                       ROUTES_PARAMETERS, int is_padded, global const int *real_count, int has_weights,
                       global const float *weights, int normalized, float factor) {
    const int token = task / THREADS_PER_ROW;
    const int first_choice = token * n_used;
    // If the batch `is_padded`, only its first `*real_count` tokens are real. A padding token goes to the experts of
    // the last real one, whose weights are read anyway.
    const int source_token = is_padded ? min(token, *real_count - 1) : token;
    scores += (size_t)source_token * stride;
    weights += (size_t)source_token * stride;

    float last_score = INFINITY;
    int last_expert = -1;
    float row_max = 0;
    float row_sum = 0;
    NO_UNROLL
    for (int choice = first_choice; choice < first_choice + n_used; choice++) {
        // Each vector lane keeps its best score, and that expert's number negated, so that a maximum finds the lowest.
        float16 best = -INFINITY;
        float16 negated_experts = 0;
        NO_UNROLL
        for (int first = 16 * THREAD_IN_ROW; first < n_experts; first += 16 * THREADS_PER_ROW) {
            const float16 candidates = unselected_scores(scores, first, n_experts, last_score, last_expert);
            negated_experts = candidates > best ? -convert_float16(first + IOTA16) : negated_experts;
            best = MAX(candidates, best);
        }
        // If the scores are NaN, this gives expert 0, and a weight that is NaN too.
        last_score = row_reduce_max(max16(best));
        last_expert = -row_reduce_max(max16(best == last_score ? negated_experts : (float16)-INFINITY));
        row_max = choice == first_choice ? last_score : row_max;
        const float weight = has_weights ? weights[last_expert] : exp(last_score - row_max);
        row_sum += weight;
        // The tasks take turns at the choices, so that they can finish them side by side.
        if (THREAD_IN_ROW == (choice - first_choice) % THREADS_PER_ROW) {
            expert_ids[choice] = last_expert;
            expert_weights[choice] = weight;
        }
    }
    NO_UNROLL
    for (int choice = first_choice + THREAD_IN_ROW; choice < first_choice + n_used; choice += THREADS_PER_ROW) {
        const float weight = expert_weights[choice];
        expert_weights[choice] = factor * (normalized ? weight / (row_sum + 1e-20f) : weight);
        if (!will_be_sorted) {
            expert_ranges[2 * choice] = choice;
            sorted_choices[choice] = choice;
            sorted_rows[choice] = choice;
            expert_ranges[2 * choice + 1] = 1;
        }
    }
}

// The next four kernels are a stable counting sort. It takes a histogram of each CHUNK choices, so that no task has to
// scan them all. Each expert's rows are padded to a multiple of `tile`, which is a power of two.

// Counts the choices from `first` up to `end` that go to `expert`. It reads whole vectors of 16.
INLINE int count_matches(global const int *expert_ids, int first, int end, int expert) {
    float16 counts = 0;
    NO_UNROLL
    for (; first < end; first += 16) {
        counts += vload16(0, expert_ids + first) == expert && IOTA16 < end - first ? (float16)1 : (float16)0;
    }
    return sum16(counts);
}

// A task is one expert in one chunk. `histograms` is [chunk][expert].
TASK void count_choices(int task, global const int *expert_ids, int n_choices, int n_experts, global int *histograms) {
    const int first = task / n_experts * CHUNK;
    histograms[task] = count_matches(expert_ids, first, min(first + CHUNK, n_choices), task % n_experts);
}

// A task is an expert. `earlier_counts[chunk][expert]` gets its choices before each chunk, and `counts` all of them.
TASK void sum_counts(int expert, global const int *histograms, int n_chunks, int n_experts, global int *earlier_counts,
                     global int *counts) {
    int count = 0;
    NO_UNROLL
    for (int first = 0; first < n_chunks; first += 8) {
        // Eight loads come before the first store, so that they overlap.
        int chunk_counts[8];
        UNROLL
        for (int i = 0; i < 8; i++) {
            chunk_counts[i] = histograms[min(first + i, n_chunks - 1) * n_experts + expert];
        }
        UNROLL
        for (int i = 0; i < 8; i++) {
            if (first + i < n_chunks) {
                earlier_counts[(first + i) * n_experts + expert] = count;
                count += chunk_counts[i];
            }
        }
    }
    counts[expert] = count;
}

// Returns the sorted rows, the ranges and the grouped matmul's tiles that the experts before `end` take together.
INLINE int3 room_before(global const int *counts, int end, int tile) {
    // Floats hold these sums exactly.
    float3 room = 0;
    NO_UNROLL
    for (int expert = THREAD_IN_ROW; expert < end; expert += THREADS_PER_ROW) {
        const uint count = counts[expert];
        room += (float3)((count + tile - 1) & -tile, min(count, 1u), (count + GROUPED_TILE - 1) / GROUPED_TILE);
    }
    return convert_int3((float3)(row_reduce_sum(room.x), row_reduce_sum(room.y), row_reduce_sum(room.z)));
}

// THREADS_PER_ROW tasks share an expert. They find its first sorted row, and write its range, tiles and padding.
TASK void place_experts(int task, global const int *counts, int n_experts, int tile, int n_sorted_rows, int n_ranges,
                        int n_tiles, global int *first_rows, ROUTES_PARAMETERS) {
    const int expert = task / THREADS_PER_ROW;
    const int count = counts[expert];
    const int3 start = room_before(counts, expert, tile);
    if (count && THREAD_IN_ROW == 0) {
        first_rows[expert] = start.x;
        vstore2((int2)(start.x, count), start.y, expert_ranges);
    }
    NO_UNROLL
    for (int i = THREAD_IN_ROW; i * GROUPED_TILE < count; i += THREADS_PER_ROW) {
        const int first = i * GROUPED_TILE;
        vstore3((int3)(expert, start.x + first, min(count - first, GROUPED_TILE)), start.z + i, tiles);
    }
    NO_UNROLL
    for (int i = count + THREAD_IN_ROW; i < ((count + tile - 1) & -tile); i += THREADS_PER_ROW) {
        sorted_choices[start.x + i] = -1;
    }
    if (expert < n_experts - 1) {
        return;
    }

    // The last expert's tasks mark the unused ends of the tables as empty.
    const int3 used = room_before(counts, n_experts, tile);
    NO_UNROLL
    for (int i = used.x + THREAD_IN_ROW; i < n_sorted_rows; i += THREADS_PER_ROW) {
        sorted_choices[i] = -1;
    }
    NO_UNROLL
    for (int i = used.y + THREAD_IN_ROW; i < n_ranges; i += THREADS_PER_ROW) {
        vstore2((int2)0, i, expert_ranges);
    }
    NO_UNROLL
    for (int i = used.z + THREAD_IN_ROW; i < n_tiles; i += THREADS_PER_ROW) {
        vstore3((int3)0, i, tiles);
    }
}

// A task is a choice. Its row follows those of its expert's earlier choices.
TASK void place_choices(int choice, global const int *earlier_counts, global const int *first_rows, int n_experts,
                        ROUTES_PARAMETERS) {
    const int expert = expert_ids[choice];
    const int chunk = choice / CHUNK;
    const int chunk_row = first_rows[expert] + earlier_counts[chunk * n_experts + expert];
    const int row = chunk_row + count_matches(expert_ids, chunk * CHUNK, choice, expert);
    sorted_choices[row] = choice;
    sorted_rows[choice] = row;
}

// Fills the tables for the case where every token's choice j is expert j. It sets no weights.
// Task i has sorted row i and tile i, as far as there are that many.
TASK void sort_all_choices(int task, int n_tokens, int n_experts, int tile, int n_sorted_rows, int n_tiles,
                           ROUTES_PARAMETERS) {
    const int rows_per_expert = ROUND_UP(n_tokens, tile);
    if (task < n_tiles) {
        const int tiles_per_expert = (n_tokens + GROUPED_TILE - 1) / GROUPED_TILE;
        const int expert = task / tiles_per_expert;
        const int first = task % tiles_per_expert * GROUPED_TILE;
        const int3 entry = (int3)(expert, expert * rows_per_expert + first, min(n_tokens - first, GROUPED_TILE));
        vstore3(expert < n_experts ? entry : (int3)0, task, tiles);
    }
    const int expert = task / rows_per_expert;
    const int token = task % rows_per_expert;
    const int choice = token * n_experts + expert;
    const bool is_used = expert < n_experts && token < n_tokens;
    if (task < n_sorted_rows) {
        sorted_choices[task] = is_used ? choice : -1;
    }
    if (is_used) {
        expert_ids[choice] = expert;
        sorted_rows[choice] = task;
    }
    if (is_used && token == 0) {
        vstore2((int2)(task, n_tokens), expert, expert_ranges);
    }
}

// Sums each token's rows of `results` by their weights. If `n_used` is 0, `results` has each token's sum already.
// `shared` is a shared expert's result. It is scaled by the sigmoid of the token's gate, unless `gate_stride` is 0.
// A choice of weight 0 may have been left to another device, and its row may hold anything. A task is 16 values.
TASK void combine(int task, global const float *results, global const float *expert_weights, int n_used, int stride,
                  int has_shared, global const float *shared, global const float *gates, int gate_stride,
                  global float *out, int accumulate) {
    const size_t token = task / (stride / 16);
    const int vector = task % (stride / 16);
    float16 sum = accumulate ? vload16(task, out) : 0;
    NO_UNROLL
    for (size_t choice = token * n_used; choice < (token + 1) * n_used; choice++) {
        const float weight = expert_weights[choice];
        const float16 values = vload16(vector, results + choice * stride);
        sum = weight == 0 ? sum : fma(values, (float16)weight, sum);
    }
    if (n_used == 0) {
        sum += vload16(task, results);
    }
    if (has_shared) {
        sum = fma(vload16(task, shared), gate_stride ? sigmoid16(gates[token * gate_stride]) : 1, sum);
    }
    vstore16(sum, task, out);
}

// This is `combine` for the sorted rows of BF16 that matmul/gpu_grouped.cl writes. There, each 2 * LANES columns take
// LANES words, and word i has column i in its lower half and column LANES + i in its upper. A task is four words.
TASK void combine_bf16(int task, global const uint *results, global const float *expert_weights,
                       global const int *sorted_rows, int n_used, int stride, int has_shared,
                       global const float *shared, global const float *gates, int gate_stride, global float *out,
                       int accumulate) {
    const uint tasks_per_row = stride / 8;
    const size_t token = task / tasks_per_row;
    const uint word = task % tasks_per_row * 4;
    const size_t at = token * stride + word / LANES * 2 * LANES + word % LANES;
    float8 sum = accumulate ? (float8)(vload4(0, out + at), vload4(0, out + at + LANES)) : 0;
    NO_UNROLL
    for (uint choice = token * n_used; choice < (token + 1) * n_used; choice++) {
        const uint4 pairs = vload4(0, results + (size_t)sorted_rows[choice] * (stride / 2) + word);
        sum = fma(as_float8((uint8)(pairs << 16, pairs & 0xffff0000u)), (float8)expert_weights[choice], sum);
    }
    if (has_shared) {
        const float8 values = (float8)(vload4(0, shared + at), vload4(0, shared + at + LANES));
        sum = fma(values, gate_stride ? sigmoid16(gates[token * gate_stride]).s0 : 1, sum);
    }
    vstore4(sum.lo, 0, out + at);
    vstore4(sum.hi, 0, out + at + LANES);
}
