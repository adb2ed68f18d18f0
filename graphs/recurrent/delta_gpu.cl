// The recurrence of the gated delta rule and of Mamba-2, for a GPU.
// Each value head has a state S, a KEY x VALUE matrix, and each token does this:
//
//   delta rule  S = decay * S + key x beta * (value - decay * key . S)    out = query . S
//   Mamba-2     S = decay * S + key x beta * value                        out = query . S + skip * value
//
// Here `x` is the outer product. Columns of S are independent, so a work-group is 16 columns (a column tile) of one
// sequence. Each of its four sub-groups holds four columns in registers for all of the sequence's tokens. Lanes take
// the rows in turn, so that a query or key arrives in whole cache lines. state.cl, which comes before this file,
// describes the layouts.
//
// Constants from Python:
//   KEY    the key heads' size
//   MAMBA  1 for Mamba-2
//   LANES  the width of a sub-group

#define ROWS_PER_LANE (KEY / LANES)

INLINE float4 sum_across_lanes(float4 x) {
    return (float4)(sub_group_reduce_add(x.x), sub_group_reduce_add(x.y), sub_group_reduce_add(x.z),
                    sub_group_reduce_add(x.w));
}

WORK_GROUP_SIZE(4 * LANES)
kernel void delta_gpu(STATE_PARAMETERS, RECURRENCE_PARAMETERS) {
    const StateUpdate update = read_update(updates, get_group_id(0) / COLUMN_TILES);
    if (update.target < 0) {
        return;
    }
    const int tile = get_group_id(0) % COLUMN_TILES;
    const int column = 16 * tile + 4 * SUB_GROUP;
    // In a slot, this lane's first row starts here, and its next ones are LANES rows of 16 apart.
    const int lane_offset = CONV_STATE_FLOATS + (tile * KEY + LANE) * 16 + 4 * SUB_GROUP;

    float4 state[ROWS_PER_LANE];
    UNROLL
    for (int i = 0; i < ROWS_PER_LANE; i++) {
        state[i] = update.source < 0 ? 0 : vload4(0, slot_address(slots, update.source) + lane_offset + i * LANES * 16);
    }

    NO_UNROLL
    for (int token = update.first_row; token < update.first_row + update.n_rows; token++) {
        global const float *row = prepared + (size_t)token * stride;
        const float2 decay_and_beta = vload2(0, row + decay_offset(value_head_of(tile)));
        const float decay = decay_and_beta.x;
        const float beta = decay_and_beta.y;

        float keys[ROWS_PER_LANE];
        float4 key_sums = 0;
        UNROLL
        for (int i = 0; i < ROWS_PER_LANE; i++) {
            keys[i] = row[key_offset(tile) + i * LANES + LANE];
            key_sums = fma(state[i], (float4)keys[i], key_sums);
        }
        const float4 value = vload4(0, row + FIRST_VALUE_CHANNEL + column);
        const float4 change = beta * (MAMBA ? value : value - decay * sum_across_lanes(key_sums));

        float4 query_sums = 0;
        UNROLL
        for (int i = 0; i < ROWS_PER_LANE; i++) {
            state[i] = fma(change, (float4)keys[i], state[i] * decay);
            query_sums = fma(state[i], (float4)row[query_offset(tile) + i * LANES + LANE], query_sums);
        }
        const float4 result = sum_across_lanes(query_sums) + (MAMBA ? value * skips[value_head_of(tile)] : 0);
        if (LANE == 0) {
            vstore4(result, 0, out + (size_t)token * out_stride + column);
        }
    }

    UNROLL
    for (int i = 0; i < ROWS_PER_LANE; i++) {
        vstore4(state[i], 0, slot_address(slots, update.target) + lane_offset + i * LANES * 16);
    }
}
