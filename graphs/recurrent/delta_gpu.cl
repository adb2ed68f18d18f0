// delta.cl for a GPU. A sub-group holds four columns of a head's state in registers for all of a sequence's tokens,
// with the rows dealt out among its lanes, so that a query or key arrives in whole cache lines. A work-group is a strip.
#define ROWS (KEY / LANES)

INLINE float4 across_lanes(float4 x) {
    return (float4)(sub_group_reduce_add(x.x), sub_group_reduce_add(x.y), sub_group_reduce_add(x.z), sub_group_reduce_add(x.w));
}

WORK_GROUP_SIZE(4 * LANES)
kernel void delta_gpu(STATE_PARAMETERS, PREPARED_PARAMETERS) {
    const StateUpdate move = MOVE(get_group_id(0) / STRIPS);
    if (move.target < 0) return;
    const int strip = get_group_id(0) % STRIPS, column = 16 * strip + 4 * SUB_GROUP;
    const int own = TAIL_FLOATS + (strip * KEY + LANE) * 16 + 4 * SUB_GROUP;
    float4 state[ROWS];
    UNROLL for (int i = 0; i < ROWS; i++) state[i] = move.source < 0 ? 0 : vload4(0, SLOT(move.source) + own + i * LANES * 16);
    NO_UNROLL for (int token = move.first_row; token < move.first_row + move.n_rows; token++) {
        global const float *row = prepared + (size_t)token * stride;
        const float2 rates = vload2(0, row + RATES_AT(HEAD_OF(strip)));
        float keys[ROWS];
        float4 recalled = 0, answer = 0;
        UNROLL for (int i = 0; i < ROWS; i++) {
            keys[i] = row[KEY_AT(strip) + i * LANES + LANE];
            recalled = fma(state[i], (float4)keys[i], recalled);
        }
        const float4 value = vload4(0, row + VALUES_AT + column);
        const float4 change = rates.y * (MAMBA ? value : value - rates.x * across_lanes(recalled));
        UNROLL for (int i = 0; i < ROWS; i++) {
            state[i] = fma(change, (float4)keys[i], state[i] * rates.x);
            answer = fma(state[i], (float4)row[QUERY_AT(strip) + i * LANES + LANE], answer);
        }
        answer = across_lanes(answer) + (MAMBA ? value * skips[HEAD_OF(strip)] : 0);
        if (LANE == 0) vstore4(answer, 0, out + (size_t)token * out_stride + column);
    }
    UNROLL for (int i = 0; i < ROWS; i++) vstore4(state[i], 0, SLOT(move.target) + own + i * LANES * 16);
}
