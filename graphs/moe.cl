// A choice is one of a token's experts: choice `token * n_used + j` is its j-th best. Matmuls want the choices of one
// expert side by side, so each gets a place. `sorted_rows` and `sorted_choices` map one to the other; padding's owner is -1.
// `expert_ranges` holds the first place and the length of each expert's stretch, and then empty ones.
#define ROUTES_PARAMETERS global int *expert_ids, global float *expert_weights, global int *sorted_rows, global int *sorted_choices, global int *expert_ranges

// The scores of the sixteen experts from `at` on that rank below the last choice. Of equal ones the first ranks higher.
INLINE float16 still_open(global const float *scores, int at, int n_experts, float last_score, int last) {
    const float16 own = load_masked(scores, at, n_experts);
    const int16 expert = at + IOTA16;
    return expert < n_experts && (own < last_score || (own == last_score && expert > last)) ? own : (float16)-INFINITY;
}

// A group of experts counts by its two best, or under a softmax by its best.
INLINE float group_rank(global const float *ranks, int size, int sigmoid) {
    float best = -INFINITY, second = -INFINITY;
    NO_UNROLL for (int i = 0; i < size; i++) second = MAX(second, MIN(best, ranks[i])), best = MAX(best, ranks[i]);
    return sigmoid && size > 1 ? best + second : best;
}

// For routers that weigh all experts before they choose. Those outside the best groups rank last. A task is a token.
TASK void weigh_experts(int token, global const float *scores, int scores_stride, int n_experts, int sigmoid, int has_biases,
                        global const float *biases, int n_groups, int n_groups_used, global float *ranks, global float *weights, int stride) {
    scores += (size_t)token * scores_stride, ranks += (size_t)token * stride, weights += (size_t)token * stride;
    float top = -INFINITY, total = 0;
    NO_UNROLL for (int i = 0; i < n_experts && !sigmoid; i++) top = MAX(top, scores[i]);
    NO_UNROLL for (int i = 0; i < n_experts && !sigmoid; i++) total += exp(scores[i] - top);
    NO_UNROLL for (int i = 0; i < n_experts; i++) {
        const float weight = sigmoid ? 1 / (1 + exp(-scores[i])) : exp(scores[i] - top) / total;
        weights[i] = weight, ranks[i] = has_biases ? weight + biases[i] : weight;
    }
    const int size = n_experts / n_groups;
    NO_UNROLL for (int n_left = n_groups; n_left > n_groups_used; n_left--) {
        float lowest = INFINITY;
        int worst = 0;
        NO_UNROLL for (int group = 0; group < n_groups; group++) {
            const float rank = group_rank(ranks + group * size, size, sigmoid);
            if (rank > -INFINITY && rank <= lowest) lowest = rank, worst = group;
        }
        NO_UNROLL for (int i = 0; i < size; i++) ranks[worst * size + i] = -INFINITY;
    }
}

// Choice j of each token is expert j. A task is a place.
TASK void sort_all_choices(int place, int n_tokens, int n_experts, int tile, ROUTES_PARAMETERS) {
    const int pitch = ROUND_UP(n_tokens, tile), expert = place / pitch, token = place % pitch, choice = token * n_experts + expert;
    const bool is_taken = expert < n_experts && token < n_tokens;
    sorted_choices[place] = is_taken ? choice : -1;
    if (is_taken) expert_ids[choice] = expert, sorted_rows[choice] = place;
    if (is_taken && !token) expert_ranges[2 * expert] = place, expert_ranges[2 * expert + 1] = n_tokens;
}

// A crew takes a token's best experts, and their shares: their `weights`, or else a softmax over those alone.
// Ungrouped, a choice is a stretch.
TASK void select_top_k(int task, global const float *scores, int stride, int n_experts, int n_used, int grouped, ROUTES_PARAMETERS,
                 int is_padded, global const int *real_count, int has_weights, global const float *weights, int normalized, float factor) {
    const int first = task / THREADS_PER_ROW * n_used;
    // Padding goes to the experts of the last real token, whose weights are read anyway.
    const size_t row = (size_t)(is_padded ? min(task / THREADS_PER_ROW, *real_count - 1) : task / THREADS_PER_ROW) * stride;
    scores += row, weights += row;
    float last_score = INFINITY, top = 0, total = 0;
    int last = -1;
    NO_UNROLL for (int choice = first; choice < first + n_used; choice++) {
        float16 best = -INFINITY, negated_expert = 0;
        NO_UNROLL for (int at = 16 * THREAD_IN_ROW; at < n_experts; at += 16 * THREADS_PER_ROW) {
            const float16 open = still_open(scores, at, n_experts, last_score, last);
            negated_expert = open > best ? -convert_float16(at + IOTA16) : negated_expert;
            best = MAX(open, best);
        }
        // Scores that are not numbers leave expert 0, and a share that is no number either.
        last_score = row_reduce_max(max16(best));
        last = -row_reduce_max(max16(best == last_score ? negated_expert : (float16)-INFINITY));
        top = choice == first ? last_score : top;
        const float share = has_weights ? weights[last] : exp(last_score - top);
        total += share;
        if (THREAD_IN_ROW == 0) expert_ids[choice] = last, expert_weights[choice] = share;
    }
    NO_UNROLL for (int choice = first; choice < first + n_used && THREAD_IN_ROW == 0; choice++) {
        expert_weights[choice] = factor * (normalized ? expert_weights[choice] / (total + 1e-20f) : expert_weights[choice]);
        if (!grouped) sorted_rows[choice] = sorted_choices[choice] = expert_ranges[2 * choice] = choice, expert_ranges[2 * choice + 1] = 1;
    }
}

INLINE float16 matches(global const int *expert_ids, int at, int n_choices, int expert) {
    return vload16(0, expert_ids + at) == expert && at + IOTA16 < n_choices ? (float16)1 : (float16)0;
}

TASK void count_choices(int expert, global const int *expert_ids, int n_choices, global int *counts) {
    float16 count = 0;
    NO_UNROLL for (int at = 0; at < n_choices; at += 16) count += matches(expert_ids, at, n_choices, expert);
    counts[expert] = sum16(count);
}

// Stretches start at multiples of `tile`. All experts share the work of marking what is left over as empty.
TASK void sort_choices(int expert, global const int *counts, int n_experts, int n_choices, int tile, int n_sorted_rows, int n_ranges,
                        ROUTES_PARAMETERS) {
    int place = 0, span = 0, places_used = 0, spans_used = 0;
    NO_UNROLL for (int other = 0; other < n_experts; other++) {
        if (other == expert) place = places_used, span = spans_used;
        places_used += (counts[other] + tile - 1) & -tile, spans_used += counts[other] > 0;
    }
    NO_UNROLL for (int i = places_used + expert; i < n_sorted_rows; i += n_experts) sorted_choices[i] = -1;
    if (spans_used + expert < n_ranges) expert_ranges[2 * (spans_used + expert) + 1] = 0;
    if (!counts[expert]) return;
    expert_ranges[2 * span] = place, expert_ranges[2 * span + 1] = counts[expert];
    NO_UNROLL for (int at = 0; at < n_choices; at += 16) {
        if (!any(matches(expert_ids, at, n_choices, expert) != 0)) continue;
        NO_UNROLL for (int choice = at; choice < min(at + 16, n_choices); choice++)
            if (expert_ids[choice] == expert) sorted_choices[place] = choice, sorted_rows[choice] = place++;
    }
    NO_UNROLL for (; place & (tile - 1); place++) sorted_choices[place] = -1;
}

// Sums each token's results by their shares, with a shared expert's behind its gate, if any. A task is 16 values.
TASK void combine(int task, global const float *results, global const float *expert_weights, int n_used, int stride, int has_shared,
                  global const float *shared, global const float *gates, int gate_stride, global float *out, int accumulate) {
    const size_t token = task / (stride / 16);
    const int piece = task % (stride / 16);
    float16 total = accumulate ? vload16(task, out) : 0;
    NO_UNROLL for (size_t choice = token * n_used; choice < (token + 1) * n_used; choice++)
        total = fma(vload16(piece, results + choice * stride), (float16)expert_weights[choice], total);
    if (!n_used) total += vload16(task, results);
    if (has_shared) total = fma(vload16(task, shared), gate_stride ? sigmoid16(gates[token * gate_stride]) : 1, total);
    vstore16(total, task, out);
}
