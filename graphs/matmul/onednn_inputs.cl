// A matmul's input as oneDNN takes it: [place][column], in FP16 or with IN_BYTES as signed bytes with a scale for each
// 32. A place holds a token, or for experts the choice that `sources` names. Places that hold nothing stay unwritten,
// since their results are dropped. Each token is scaled by a power of two, which its entry in `factors` undoes.
// With SUM_RUN, `sums` gets the sum of each so many values, twice: onednn_weights.cl has each minimum in two parts.
#define INPUT_PARAMETERS global const float *x, int x_stride, int width, int function, global const float *other, int other_stride
#define APPLIED(row, at) applied(function, x + (size_t)(row) * x_stride, other + (size_t)(row) * other_stride, at, width)
// With the peak below 2^10, a sum of 32 values stays within FP16 too.
#define HEADROOM 4

// All but the norm's factor.
INLINE float16 applied(int function, global const float *x, global const float *other, int at, int width) {
    const float16 value = load_masked(x, at, width);
    if (function == IDENTITY) return value;
    const float16 second = load_masked(other, at, width);
    return function == RMS_NORM ? value * second : gated(function, value, second);
}

// A crew finds the peak and the sum of squares of one of a row's SHARES.
TASK void measure_inputs(int task, INPUT_PARAMETERS, global float *measures) {
    const int row = task / THREADS_PER_ROW / SHARES, share = task / THREADS_PER_ROW % SHARES;
    float16 squares = 0, peaks = 0;
    NO_UNROLL for (int at = 16 * (share * THREADS_PER_ROW + THREAD_IN_ROW); at < width; at += 16 * SHARES * THREADS_PER_ROW) {
        const float16 size = fabs(APPLIED(row, at));
        peaks = MAX(size, peaks);
        if (function == RMS_NORM) {
            const float16 value = load_masked(x + (size_t)row * x_stride, at, width);
            squares = fma(value, value, squares);
        }
    }
    const float peak = row_reduce_max(max16(peaks)), total = row_reduce_sum(sum16(squares));
    if (THREAD_IN_ROW == 0) measures[2 * SHARES * row + share] = peak, measures[2 * SHARES * row + SHARES + share] = total;
}

// A task is 32 values. A row of `x` serves `repeats` choices.
TASK void stage_inputs(int task, INPUT_PARAMETERS, float epsilon, global const float *measures, int routed, global const int *sources,
                       int repeats, global uchar *inputs, global half *input_scales, global half *sums, global float *factors) {
    const int runs = (width + 31) / 32, place = task / runs, run = task % runs, source = routed ? sources[place] : place;
    if (source < 0) return;
    const int row = source / repeats, shift = fp16_scale_exponent(max8(vload8(2 * row, measures)), -120, 120) - HEADROOM;
    if (run == 0) factors[place] = power_of_two(-shift) * (function == RMS_NORM ? rsqrt(sum8(vload8(2 * row + 1, measures)) / width + epsilon) : 1);
    const float16 low = APPLIED(row, 32 * run) * power_of_two(shift), high = APPLIED(row, 32 * run + 16) * power_of_two(shift);
#if IN_BYTES
    // Rounding the step upwards keeps every code within 127.
    const float peak = max16(MAX(fabs(low), fabs(high)));
    vstore_half_rtp(peak * (1.0f / 127), task, input_scales);
    const float step = vload_half(task, input_scales), inverse = step > 0 ? native_recip(step) : 0;
    ((global char16 *)inputs)[2 * (size_t)task] = convert_char16(as_int16(fma(low, (float16)inverse, (float16)ROUNDING_MAGIC)));
    ((global char16 *)inputs)[2 * (size_t)task + 1] = convert_char16(as_int16(fma(high, (float16)inverse, (float16)ROUNDING_MAGIC)));
#else
    vstorea_half16_rte(low, 2 * (size_t)task, (global half *)inputs);
    vstorea_half16_rte(high, 2 * (size_t)task + 1, (global half *)inputs);
#endif
#if SUM_RUN == 32
    vstorea_half2_rte((float2)sum16(low + high), task, sums);
#elif SUM_RUN == 16
    vstorea_half4_rte((float4)((float2)sum16(low), (float2)sum16(high)), task, sums);
#endif
}
