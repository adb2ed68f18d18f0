// A choice is one of a token's experts: choice `token * n_used + j` is its j-th best. Matmuls want the choices of one
// expert side by side, so each gets a place. `sorted_rows` and `sorted_choices` map one to the other; padding's owner is -1.
// `expert_ranges` holds the first place and the length of each expert's stretch, and then empty ones.
#define ROUTES_PARAMETERS global int *expert_ids, global float *expert_weights, global int *sorted_rows, global int *sorted_choices, global int *expert_ranges

// The scores of the sixteen experts from `at` on that rank below the last choice. Of equal ones the first ranks higher.
INLINE float16 still_open(global const float *scores, int at, int n_experts, float last_score, int last) {
    const float16 own = load_within(scores, at, n_experts);
    const int16 expert = at + COUNT16;
    return expert < n_experts && (own < last_score || (own == last_score && expert > last)) ? own : (float16)-INFINITY;
}

// A group of experts counts by its two best, or under a softmax by its best.
INLINE float group_rank(global const float *ranks, int size, int sigmoid) {
    float best = -INFINITY, second = -INFINITY;
    ROLLED for (int i = 0; i < size; i++) second = LARGER(second, SMALLER(best, ranks[i])), best = LARGER(best, ranks[i]);
    return sigmoid && size > 1 ? best + second : best;
}

// For routers that weigh all experts before they choose. Those outside the best groups rank last. A task is a token.
TASK void weigh_experts(int token, global const float *scores, int scores_stride, int n_experts, int sigmoid, int has_biases,
                        global const float *biases, int n_groups, int n_groups_used, global float *ranks, global float *weights, int stride) {
    scores += (size_t)token * scores_stride, ranks += (size_t)token * stride, weights += (size_t)token * stride;
    float top = -INFINITY, total = 0;
    ROLLED for (int i = 0; i < n_experts && !sigmoid; i++) top = LARGER(top, scores[i]);
    ROLLED for (int i = 0; i < n_experts && !sigmoid; i++) total += exp(scores[i] - top);
    ROLLED for (int i = 0; i < n_experts; i++) {
        const float weight = sigmoid ? 1 / (1 + exp(-scores[i])) : exp(scores[i] - top) / total;
        weights[i] = weight, ranks[i] = has_biases ? weight + biases[i] : weight;
    }
    const int size = n_experts / n_groups;
    ROLLED for (int n_left = n_groups; n_left > n_groups_used; n_left--) {
        float lowest = INFINITY;
        int worst = 0;
        ROLLED for (int group = 0; group < n_groups; group++) {
            const float rank = group_rank(ranks + group * size, size, sigmoid);
            if (rank > -INFINITY && rank <= lowest) lowest = rank, worst = group;
        }
        ROLLED for (int i = 0; i < size; i++) ranks[worst * size + i] = -INFINITY;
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
    const int first = task / CREW * n_used;
    // Padding goes to the experts of the last real token, whose weights are read anyway.
    const size_t row = (size_t)(is_padded ? min(task / CREW, *real_count - 1) : task / CREW) * stride;
    scores += row, weights += row;
    float last_score = INFINITY, top = 0, total = 0;
    int last = -1;
    ROLLED for (int choice = first; choice < first + n_used; choice++) {
        float16 best = -INFINITY, negated_expert = 0;
        ROLLED for (int at = 16 * CREW_MEMBER; at < n_experts; at += 16 * CREW) {
            const float16 open = still_open(scores, at, n_experts, last_score, last);
            negated_expert = open > best ? -convert_float16(at + COUNT16) : negated_expert;
            best = LARGER(open, best);
        }
        // Scores that are not numbers leave expert 0, and a share that is no number either.
        last_score = crew_largest(largest16(best));
        last = -crew_largest(largest16(best == last_score ? negated_expert : (float16)-INFINITY));
        top = choice == first ? last_score : top;
        const float share = has_weights ? weights[last] : exp(last_score - top);
        total += share;
        if (CREW_MEMBER == 0) expert_ids[choice] = last, expert_weights[choice] = share;
    }
    ROLLED for (int choice = first; choice < first + n_used && CREW_MEMBER == 0; choice++) {
        expert_weights[choice] = factor * (normalized ? expert_weights[choice] / (total + 1e-20f) : expert_weights[choice]);
        if (!grouped) sorted_rows[choice] = sorted_choices[choice] = expert_ranges[2 * choice] = choice, expert_ranges[2 * choice + 1] = 1;
    }
}

INLINE float16 matches(global const int *expert_ids, int at, int n_choices, int expert) {
    return vload16(0, expert_ids + at) == expert && at + COUNT16 < n_choices ? (float16)1 : (float16)0;
}

TASK void count_choices(int expert, global const int *expert_ids, int n_choices, global int *counts) {
    float16 count = 0;
    ROLLED for (int at = 0; at < n_choices; at += 16) count += matches(expert_ids, at, n_choices, expert);
    counts[expert] = sum16(count);
}

// Stretches start at multiples of `tile`. All experts share the work of marking what is left over as empty.
TASK void sort_choices(int expert, global const int *counts, int n_experts, int n_choices, int tile, int n_sorted_rows, int n_ranges,
                        ROUTES_PARAMETERS) {
    int place = 0, span = 0, places_used = 0, spans_used = 0;
    ROLLED for (int other = 0; other < n_experts; other++) {
        if (other == expert) place = places_used, span = spans_used;
        places_used += (counts[other] + tile - 1) & -tile, spans_used += counts[other] > 0;
    }
    ROLLED for (int i = places_used + expert; i < n_sorted_rows; i += n_experts) sorted_choices[i] = -1;
    if (spans_used + expert < n_ranges) expert_ranges[2 * (spans_used + expert) + 1] = 0;
    if (!counts[expert]) return;
    expert_ranges[2 * span] = place, expert_ranges[2 * span + 1] = counts[expert];
    ROLLED for (int at = 0; at < n_choices; at += 16) {
        if (!any(matches(expert_ids, at, n_choices, expert) != 0)) continue;
        ROLLED for (int choice = at; choice < min(at + 16, n_choices); choice++)
            if (expert_ids[choice] == expert) sorted_choices[place] = choice, sorted_rows[choice] = place++;
    }
    ROLLED for (; place & (tile - 1); place++) sorted_choices[place] = -1;
}

// Sums each token's results by their shares, with a shared expert's behind its gate, if any. A task is 16 values.
TASK void combine(int task, global const float *results, global const float *expert_weights, int n_used, int stride, int has_shared,
                  global const float *shared, global const float *gates, int gate_stride, global float *out, int accumulate) {
    const size_t token = task / (stride / 16);
    const int piece = task % (stride / 16);
    float16 total = accumulate ? vload16(task, out) : 0;
    ROLLED for (size_t choice = token * n_used; choice < (token + 1) * n_used; choice++)
        total = fma(vload16(piece, results + choice * stride), (float16)expert_weights[choice], total);
    if (!n_used) total += vload16(task, results);
    if (has_shared) total = fma(vload16(task, shared), gate_stride ? sigmoid16(gates[token * gate_stride]) : 1, total);
    vstore16(total, task, out);
}
