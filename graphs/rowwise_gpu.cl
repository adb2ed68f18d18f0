// rowwise.cl for a GPU. A work-item has four neighbouring values, so eight lanes make a run. A token has `n_parts`
// work-groups, which write different parts of it; each reads the whole row where it needs its norm or peak.
INLINE float4 load4(global const float *row, int at, int width) {
    if (at + 4 <= width) return vload4(0, row + at);
    return (float4)(at < width ? row[at] : 0, at + 1 < width ? row[at + 1] : 0, at + 2 < width ? row[at + 2] : 0, 0);
}

// All but the norm's factor.
INLINE float4 applied(int function, global const float *x, global const float *other, int at, int width) {
    float4 value = load4(x, at, width);
    if (function == IDENTITY) return value;
    return function == RMS_NORM ? value * load4(other, at, width) : gated(function, value, load4(other, at, width));
}

INLINE float largest4(float4 x) { return fmax(fmax(fabs(x.x), fabs(x.y)), fmax(fabs(x.z), fabs(x.w))); }

WORK_GROUP_SIZE(ITEMS)
kernel void rowwise_gpu(global const float *x, int x_stride, int width, int function, global const float *other,
                        int other_stride, float epsilon, global uchar *out, int tile, PLACING_PARAMETERS, int n_tokens, int n_parts) {
    local float2 shared[ITEMS / LANES];
    const int task = get_group_id(0) / n_parts, runs = (width + 31) / 32, token = PLACE_OF(task);
    x += (size_t)(task / repeats) * x_stride, other += (size_t)(task / repeats) * other_stride;
    float squares = 0, peak = 0;
    if (function == RMS_NORM || OPERAND == HALVES) {
        for (int at = 4 * LOCAL_ID; at < width; at += 4 * ITEMS) {
            if (function == RMS_NORM) squares += dot(load4(x, at, width), load4(x, at, width));
            if (OPERAND == HALVES) peak = fmax(peak, largest4(applied(function, x, other, at, width)));
        }
        float2 own = (float2)(sub_group_reduce_add(squares), sub_group_reduce_max(peak));
        if (LANE == 0) shared[SUB_GROUP] = own;
        BARRIER;
        squares = 0;
        for (int i = 0; i < ITEMS / LANES; i++) squares += shared[i].x, peak = fmax(peak, shared[i].y);
    }
    const float factor = function == RMS_NORM ? rsqrt(squares / width + epsilon) : 1;
#if OPERAND == HALVES
    const int shift = fp16_scale_exponent(peak, -120, 120);
    if (LOCAL_ID == 0) ((global float *)out)[token] = factor * power_of_two(-shift);
    global half *halves = (global half *)(out + HALVES_AT(n_tokens)) + ((size_t)(token / tile) * 2 * runs * tile + token % tile) * 16;
    for (int at = 4 * LOCAL_ID; at < 32 * runs; at += 4 * ITEMS)
        vstore_half4_rte(applied(function, x, other, at, width).xzyw * power_of_two(shift), 0, halves + at / 16 * tile * 16 + at % 16);
#else
    for (int start = get_group_id(0) % n_parts * 4 * ITEMS; start < width; start += n_parts * 4 * ITEMS) {
        const int at = start + 4 * LOCAL_ID, word = LOCAL_ID % 8;
        global ActivationBlock *run = (global ActivationBlock *)out + ((size_t)(token / tile) * runs + at / 32) * tile + token % tile;
        float4 values = applied(function, x, other, at, width) * factor;
#if OPERAND == FLOATS
        if (at < 32 * runs) vstore4(values, word, run->words);
#else
        peak = cluster_max(largest4(values), 8);
        float4 rounded = rint(values * (peak > 1e-30f ? 127 / peak : 0));
        float step = peak * (1.0f / 127), part_sum = cluster_sum(rounded.x + rounded.y + rounded.z + rounded.w, 4) * step;
        float other_sum = intel_sub_group_shuffle_xor(part_sum, 4);
        if (at < 32 * runs) run->words[word] = as_int(convert_char4(rounded));
        if (at < 32 * runs && word == 0) vstore4((float4)(step, part_sum + other_sum, part_sum, other_sum), 0, &run->scale);
#endif
    }
#endif
}
