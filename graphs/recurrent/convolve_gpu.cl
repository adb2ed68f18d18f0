// This is `convolve` for a GPU. It follows state.cl and convolve.cl, which describe the layouts and the arguments.
//
// A sub-group takes one head of one token, and each lane some neighbouring channels, so loads are whole cache lines.
// A work-group's sub-groups take the same head of neighbouring tokens, which share most of their inputs in L1.
//
// Constants from Python: those of convolve.cl, SUB_GROUPS (in a work-group) and LANES.
#define MAX_PER_LANE (MAX(KEY, VALUE) / LANES)

// This is a loop over those of the MAX_PER_LANE channels that a lane has in this head.
#define FOR_CHANNELS(i, per_lane)          \
    UNROLL                                 \
    for (int i = 0; i < MAX_PER_LANE; i++) \
        if (i < (per_lane))

WORK_GROUP_SIZE(SUB_GROUPS *LANES)
kernel void convolve_gpu(STATE_PARAMETERS, CONVOLVE_PARAMETERS, int n_tokens) {
    const int token = get_group_id(0) / HEADS_PER_TOKEN * SUB_GROUPS + SUB_GROUP;
    if (token >= n_tokens) {
        return;
    }
    const StateUpdate update = find_update(updates, token);
    if (update.target < 0) {
        return;
    }
    // Value heads are numbered from 0. Key heads come before them, and query heads before those.
    const int head = (int)(get_group_id(0) % HEADS_PER_TOKEN) - 2 * KEY_HEADS;
    const bool is_value = head >= 0;
    const int per_lane = (is_value ? VALUE : KEY) / LANES;
    const uint first = FIRST_VALUE_CHANNEL + (head * LANES + LANE) * per_lane;
    prepared += (size_t)token * stride;
    journal += (size_t)token * stride;

    float sums[MAX_PER_LANE] = {0};
    float inputs[MAX_PER_LANE] = {0};
    if (MAMBA) {
        FOR_CHANNELS(i, per_lane) {
            sums[i] = (tap_biases + first)[i];
        }
    }
    UNROLL
    for (int tap = 0; tap < TAPS; tap++) {
        // A row from before the sequence's start counts as zeros. The token's own row is read in its place, since a
        // branch would keep the loads from overlapping.
        const int own_row = token - update.first_row;
        const int row = own_row + tap - (TAPS - 1);
        const bool is_used = has_input(update, row);
        global const float *input = input_row(slots, update, x, x_stride, is_used ? row : own_row) + first;
        global const float *weights = taps + tap * CHANNELS + first;
        FOR_CHANNELS(i, per_lane) {
            inputs[i] = input[i];
            sums[i] = fma(inputs[i] * (is_used ? 1.0f : 0.0f), weights[i], sums[i]);
        }
    }
    // The last tap's inputs are the token's own.
    if (token < n_journaled) {
        FOR_CHANNELS(i, per_lane) {
            (journal + first)[i] = inputs[i];
        }
    }

    float squares = 0;
    FOR_CHANNELS(i, per_lane) {
        // This is SiLU. The exponent stops at 126, so that the power of two stays finite.
        sums[i] *= 1 / (1 + native_exp2(fmin(-LOG2_E * sums[i], 126)));
        squares = fma(sums[i], sums[i], squares);
    }
    const bool is_query = head < -KEY_HEADS;
    const float factor = MAMBA || is_value ? 1 : rsqrt((sub_group_reduce_add(squares) + 1e-6f) * (is_query ? KEY : 1));
    FOR_CHANNELS(i, per_lane) {
        (prepared + first)[i] = sums[i] * factor;
    }

    // The CPU's compiler may load what all lanes share before it looks at their condition, so the index must be valid.
    const int rated_head = max(head, 0);
    if (is_value && LANE == 0) {
        const size_t rate = (size_t)token * rate_stride + rated_head;
        write_rates(rated_head, betas[rate], alphas[rate], decays, step_biases, token < n_journaled, journal, prepared);
    }
}
