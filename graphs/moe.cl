// The routing kernels of a mixture of experts (MoE). They need no constants from Python. In order:
//   weigh_experts  turns router logits into weights, for routers that do so before they select
//   select_top_k   picks each token's `n_used` experts and their weights
//   count_choices  and sort_choices group those by expert, for the experts' matmuls
//   combine        sums each token's results by their weights
//
// A choice is one expert of one token: choice `token * n_used + j` is the token's j-th best. The matmuls read one
// expert's inputs from consecutive rows, so each choice gets a sorted row. These are the tables:
//   expert_ids[choice]      its expert
//   expert_weights[choice]  the weight of its result
//   sorted_rows[choice]     its sorted row
//   sorted_choices[row]     the choice in that sorted row, or -1 for padding
//   expert_ranges[i]        two ints: the first sorted row and the number of rows of the i-th expert that has any.
//                           Ranges of length 0 follow those
#define ROUTES_PARAMETERS                                                                                      \
    global int *expert_ids, global float *expert_weights, global int *sorted_rows, global int *sorted_choices, \
        global int *expert_ranges

// A group of experts scores the sum of its two best under a sigmoid (DeepSeek V3), and its best under a softmax (V2).
INLINE float group_score(global const float *scores, int group_size, int sigmoid) {
    float best = -INFINITY;
    float second = -INFINITY;
    NO_UNROLL
    for (int i = 0; i < group_size; i++) {
        second = MAX(second, MIN(best, scores[i]));
        best = MAX(best, scores[i]);
    }
    return sigmoid && group_size > 1 ? best + second : best;
}

// Sets the scores of the worst group that is still in the running to minus infinity. Of equal groups, the last goes.
INLINE void drop_worst_group(global float *scores, int n_groups, int group_size, int sigmoid) {
    float lowest = INFINITY;
    int worst = 0;
    NO_UNROLL
    for (int group = 0; group < n_groups; group++) {
        const float score = group_score(scores + group * group_size, group_size, sigmoid);
        if (score > -INFINITY && score <= lowest) {
            lowest = score;
            worst = group;
        }
    }
    NO_UNROLL
    for (int i = 0; i < group_size; i++) {
        scores[worst * group_size + i] = -INFINITY;
    }
}

// A task is a token. `weights` gets the sigmoid or the softmax of its logits. `scores`, by which the experts will be
// selected, gets the weights plus `biases`, or minus infinity outside the best `n_groups_used` groups.
TASK void weigh_experts(int token, global const float *logits, int logits_stride, int n_experts, int sigmoid,
                        int has_biases, global const float *biases, int n_groups, int n_groups_used,
                        global float *scores, global float *weights, int stride) {
    logits += (size_t)token * logits_stride;
    scores += (size_t)token * stride;
    weights += (size_t)token * stride;
    float row_max = -INFINITY;
    float row_sum = 0;
    if (!sigmoid) {
        NO_UNROLL
        for (int i = 0; i < n_experts; i++) {
            row_max = MAX(row_max, logits[i]);
        }
        NO_UNROLL
        for (int i = 0; i < n_experts; i++) {
            row_sum += exp(logits[i] - row_max);
        }
    }
    NO_UNROLL
    for (int i = 0; i < n_experts; i++) {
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
// ones are those up to `last_expert` in that order.
INLINE float16 unselected_scores(global const float *scores, int first, int n_experts, float last_score,
                                 int last_expert) {
    const float16 values = load_masked(scores, first, n_experts);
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
        if (THREAD_IN_ROW == 0) {
            expert_ids[choice] = last_expert;
            expert_weights[choice] = weight;
        }
    }
    if (THREAD_IN_ROW != 0) {
        return;
    }
    NO_UNROLL
    for (int choice = first_choice; choice < first_choice + n_used; choice++) {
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

// Returns 1 for each of the 16 choices from `first` on that goes to `expert`, and 0 for the others.
INLINE float16 goes_to_expert(global const int *expert_ids, int first, int n_choices, int expert) {
    return vload16(0, expert_ids + first) == expert && first + IOTA16 < n_choices ? (float16)1 : (float16)0;
}

// A task is an expert, and counts the choices that go to it.
TASK void count_choices(int expert, global const int *expert_ids, int n_choices, global int *counts) {
    float16 count = 0;
    NO_UNROLL
    for (int first = 0; first < n_choices; first += 16) {
        count += goes_to_expert(expert_ids, first, n_choices, expert);
    }
    counts[expert] = sum16(count);
}

// This is a counting sort, in which a task is an expert. Each expert's rows are padded to a multiple of `tile`, which
// is a power of two, so that no tile of a matmul has two experts.
TASK void sort_choices(int expert, global const int *counts, int n_experts, int n_choices, int tile, int n_sorted_rows,
                       int n_ranges, ROUTES_PARAMETERS) {
    // Each task sums all counts again, to find where its own rows and its own range start.
    int row = 0;
    int range = 0;
    int rows_used = 0;
    int ranges_used = 0;
    NO_UNROLL
    for (int other = 0; other < n_experts; other++) {
        if (other == expert) {
            row = rows_used;
            range = ranges_used;
        }
        rows_used += (counts[other] + tile - 1) & -tile;
        ranges_used += counts[other] > 0 ? 1 : 0;
    }

    // The tasks share the work of marking the unused rows and ranges as empty.
    NO_UNROLL
    for (int i = rows_used + expert; i < n_sorted_rows; i += n_experts) {
        sorted_choices[i] = -1;
    }
    if (ranges_used + expert < n_ranges) {
        expert_ranges[2 * (ranges_used + expert) + 1] = 0;
    }
    if (!counts[expert]) {
        return;
    }

    expert_ranges[2 * range] = row;
    expert_ranges[2 * range + 1] = counts[expert];
    NO_UNROLL
    for (int first = 0; first < n_choices; first += 16) {
        if (!any(goes_to_expert(expert_ids, first, n_choices, expert) != 0)) {
            continue;
        }
        NO_UNROLL
        for (int choice = first; choice < min(first + 16, n_choices); choice++) {
            if (expert_ids[choice] == expert) {
                sorted_choices[row] = choice;
                sorted_rows[choice] = row;
                row++;
            }
        }
    }
    NO_UNROLL
    for (; row & (tile - 1); row++) {
        sorted_choices[row] = -1;
    }
}

// Fills the tables for the case where every token's choice j is expert j. It sets no weights. A task is a sorted row.
TASK void sort_all_choices(int row, int n_tokens, int n_experts, int tile, ROUTES_PARAMETERS) {
    const int rows_per_expert = ROUND_UP(n_tokens, tile);
    const int expert = row / rows_per_expert;
    const int token = row % rows_per_expert;
    const int choice = token * n_experts + expert;
    const bool is_used = expert < n_experts && token < n_tokens;
    sorted_choices[row] = is_used ? choice : -1;
    if (is_used) {
        expert_ids[choice] = expert;
        sorted_rows[choice] = row;
    }
    if (is_used && token == 0) {
        expert_ranges[2 * expert] = row;
        expert_ranges[2 * expert + 1] = n_tokens;
    }
}

// Sums each token's rows of `results` by their weights. If `n_used` is 0, `results` has each token's sum already.
// `shared` is a shared expert's result. It is scaled by the sigmoid of the token's gate, unless `gate_stride` is 0.
// A task is 16 values.
TASK void combine(int task, global const float *results, global const float *expert_weights, int n_used, int stride,
                  int has_shared, global const float *shared, global const float *gates, int gate_stride,
                  global float *out, int accumulate) {
    const size_t token = task / (stride / 16);
    const int vector = task % (stride / 16);
    float16 sum = accumulate ? vload16(task, out) : 0;
    NO_UNROLL
    for (size_t choice = token * n_used; choice < (token + 1) * n_used; choice++) {
        sum = fma(vload16(vector, results + choice * stride), (float16)expert_weights[choice], sum);
    }
    if (n_used == 0) {
        sum += vload16(task, results);
    }
    if (has_shared) {
        sum = fma(vload16(task, shared), gate_stride ? sigmoid16(gates[token * gate_stride]) : 1, sum);
    }
    vstore16(sum, task, out);
}
