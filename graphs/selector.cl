// DFlash2's selector, which picks one of `k` candidates for each row of a block so that they make sense in a row.
//
// A candidate's score is its logit plus dot(predecessor * gate, successor). The successor is the candidate's own row of
// one table, the predecessor is the row of another table for the token before it, and the gate belongs to the position.
// All pairs are scored side by side, so that the walk along a block only has to compare.
//
// `results` has a row as sampling.cl's `top_k` writes it: two words, of which the second is the predicted token, and
// then k pairs of token and logit. Each block has `n_guesses` consecutive rows. The kernels need no constants.

#define PREDICTED 1
#define FIRST_CANDIDATE 2

INLINE size_t candidate_at(int row, int candidate, int k) {
    return (size_t)row * (FIRST_CANDIDATE + 2 * k) + FIRST_CANDIDATE + 2 * candidate;
}

// Lists the tokens to look up in the two tables. A task is one candidate of one row. The token before a block's first
// row is its anchor, and the blocks' anchors lie `anchor_stride` apart.
TASK void list_candidates(int task, global const int *results, int k, int n_guesses, global const int *anchors,
                          int anchor_stride, global int *predecessors, global int *successors) {
    const int row = task / k;
    const int candidate = task % k;
    successors[task] = results[candidate_at(row, candidate, k)];
    if (row % n_guesses) {
        predecessors[task] = results[candidate_at(row - 1, candidate, k)];
    } else {
        predecessors[task] = anchors[row / n_guesses * anchor_stride];
    }
}

// Writes scores[row][predecessor][candidate], one for each task. The tables' rows have `rank` values.
TASK void score_candidates(int task, global const int *results, int k, int rank, global const float *gates,
                           int gate_stride, global const float *predecessors, global const float *successors,
                           int stride, global float *scores) {
    const int row = task / (k * k);
    const int candidate = task % k;
    global const float *gate = gates + (size_t)row * gate_stride;
    global const float *predecessor = predecessors + (size_t)(task / k) * stride;
    global const float *successor = successors + (size_t)(row * k + candidate) * stride;
    float16 sums = 0;
    NO_UNROLL
    for (int column = 0; column < rank; column += 16) {
        const float16 gated = load_masked(predecessor, column, rank) * load_masked(gate, column, rank);
        sums = fma(gated, load_masked(successor, column, rank), sums);
    }
    scores[task] = sum16(sums) + as_float(results[candidate_at(row, candidate, k) + 1]);
}

// A task is one block. Each row takes the best candidate after the one that the row before it took, and the first of
// equals. That becomes its predicted token, and goes to its slot of `tokens`. The slots lie `slot_stride` apart.
TASK void walk_candidates(int task, global int *results, int k, int n_guesses, global const float *scores,
                          global const int *slots, int slot_stride, global int *tokens) {
    int chosen = 0;
    NO_UNROLL
    for (int row = task * n_guesses; row < (task + 1) * n_guesses; row++) {
        global const float *after_chosen = scores + (size_t)(row * k + chosen) * k;
        float best = -INFINITY;
        chosen = 0;
        NO_UNROLL
        for (int candidate = 0; candidate < k; candidate++) {
            const float score = after_chosen[candidate];
            chosen = score > best ? candidate : chosen;
            best = score > best ? score : best;
        }
        const int token = results[candidate_at(row, chosen, k)];
        results[(size_t)row * (FIRST_CANDIDATE + 2 * k) + PREDICTED] = token;
        tokens[slots[row * slot_stride]] = token;
    }
}
