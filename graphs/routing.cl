// A choice is one of a token's experts: choice `token * n_used + j` is its j-th best. Matmuls want the choices of one
// expert side by side, so each gets a place. `places` and `owners` map one to the other; padding's owner is -1.
// `spans` holds the first place and the length of each expert's stretch, and then empty ones.
#define ROUTES_PARAMETERS global int *chosen, global float *shares, global int *places, global int *owners, global int *spans

// The scores of the sixteen experts from `at` on that rank below the last choice. Of equal ones the first ranks higher.
INLINE float16 still_open(global const float *scores, int at, int n_experts, float last_score, int last) {
    const float16 own = load_within(scores, at, n_experts);
    const int16 expert = at + COUNT16;
    return expert < n_experts && (own < last_score || (own == last_score && expert > last)) ? own : (float16)-INFINITY;
}

// A crew takes a token's best experts, and their shares: a softmax over those alone. Ungrouped, a choice is a stretch.
TASK void choose(int task, global const float *scores, int stride, int n_experts, int n_used, int grouped, ROUTES_PARAMETERS,
                 int is_padded, global const int *real_count) {
    const int first = task / CREW * n_used;
    // Padding goes to the experts of the last real token, whose weights are read anyway.
    scores += (size_t)(is_padded ? min(task / CREW, *real_count - 1) : task / CREW) * stride;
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
        const float share = exp(last_score - top);
        total += share;
        if (CREW_MEMBER == 0) chosen[choice] = last, shares[choice] = share;
    }
    ROLLED for (int choice = first; choice < first + n_used && CREW_MEMBER == 0; choice++) {
        shares[choice] /= total;
        if (!grouped) places[choice] = owners[choice] = spans[2 * choice] = choice, spans[2 * choice + 1] = 1;
    }
}

INLINE float16 matches(global const int *chosen, int at, int n_choices, int expert) {
    return vload16(0, chosen + at) == expert && at + COUNT16 < n_choices ? (float16)1 : (float16)0;
}

TASK void count_choices(int expert, global const int *chosen, int n_choices, global int *counts) {
    float16 count = 0;
    ROLLED for (int at = 0; at < n_choices; at += 16) count += matches(chosen, at, n_choices, expert);
    counts[expert] = sum16(count);
}

// Stretches start at multiples of `tile`. All experts share the work of marking what is left over as empty.
TASK void place_choices(int expert, global const int *counts, int n_experts, int n_choices, int tile, int n_places, int n_spans,
                        ROUTES_PARAMETERS) {
    int place = 0, span = 0, places_used = 0, spans_used = 0;
    ROLLED for (int other = 0; other < n_experts; other++) {
        if (other == expert) place = places_used, span = spans_used;
        places_used += (counts[other] + tile - 1) & -tile, spans_used += counts[other] > 0;
    }
    ROLLED for (int i = places_used + expert; i < n_places; i += n_experts) owners[i] = -1;
    if (spans_used + expert < n_spans) spans[2 * (spans_used + expert) + 1] = 0;
    if (!counts[expert]) return;
    spans[2 * span] = place, spans[2 * span + 1] = counts[expert];
    ROLLED for (int at = 0; at < n_choices; at += 16) {
        if (!any(matches(chosen, at, n_choices, expert) != 0)) continue;
        ROLLED for (int choice = at; choice < min(at + 16, n_choices); choice++)
            if (chosen[choice] == expert) owners[place] = choice, places[choice] = place++;
    }
    ROLLED for (; place & (tile - 1); place++) owners[place] = -1;
}

// Sums each token's results by their shares, with a shared expert's behind its own gate. A task is 16 values.
TASK void combine(int task, global const float *results, global const float *shares, int n_used, int stride, int has_shared,
                  global const float *shared, global const float *gates, int gate_stride, global float *out, int accumulate) {
    const size_t token = task / (stride / 16);
    const int piece = task % (stride / 16);
    float16 total = accumulate ? vload16(task, out) : 0;
    ROLLED for (size_t choice = token * n_used; choice < (token + 1) * n_used; choice++)
        total = fma(vload16(piece, results + choice * stride), (float16)shares[choice], total);
    if (!n_used) total += vload16(task, results);
    if (has_shared) total = fma(vload16(task, shared), sigmoid16(gates[token * gate_stride]), total);
    vstore16(total, task, out);
}
