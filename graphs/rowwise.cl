// Applies `function` to a row and writes it as a matmul's operand. A task is one of `n_parts` of a token.
// `other` is the norm's weight, or the row that a gate multiplies.
#define RUNS_A_SCALE (OPERAND == BLOCK_CODES ? 8 : 1)

INLINE void put_run(global ActivationBlock *run, const float16 *x, float peak) {
#if OPERAND == FLOATS
    UNROLL for (int i = 0; i < 2; i++) vstore16(x[i], i, run->words);
#elif OPERAND == BFLOATS
    UNROLL for (int i = 0; i < 2; i++) vstore16(convert_ushort16(to_bfloats(x[i])).s021346578a9bcedf, i, (global ushort *)run->words);
#else
    const float top_code = OPERAND == SHORTS ? 32767 : OPERAND == BLOCK_CODES ? 119 : 127;
    const float step = peak * (1 / top_code), inverse = peak > 1e-30f ? top_code / peak : 0;
    float16 codes[2];
    UNROLL for (int i = 0; i < 2; i++) {
        float16 rounded = fma(x[i], (float16)inverse, (float16)ROUNDING_MAGIC);
#if OPERAND == SHORTS
        vstore16(convert_short16(as_int16(rounded)).s021346578a9bcedf, i, (global short *)run->words);
#else
        vstore16(convert_char16(as_int16(rounded)), i, (global char *)run->words);
#endif
        codes[i] = rounded - ROUNDING_MAGIC;
    }
#if OPERAND == BLOCK_CODES
    const float16 both = codes[0] + codes[1];
    const float sum = sum16(both);
    run->start = -8 * sum;
    if (WINOGRAD) run->paired_start = -sum16(IOTA16 < 12 ? (codes[1] + 128) * codes[0] : 8 * both);
#else
    const float first = sum16(codes[0]), second = sum16(codes[1]), sum = first + second;
#if GPU_FAMILY
    run->part_sums[0] = first * step, run->part_sums[1] = second * step;
#else
    run->code_sums[0] = first, run->code_sums[1] = second;
#endif
#endif
    run->scale = step, run->sum = sum * step;
#endif
}

TASK void rowwise(int task, global const float *x, int x_stride, int width, int function, global const float *other,
                  int other_stride, float epsilon, global uchar *out, int tile, int n_parts, PLACING_PARAMETERS) {
    const int part = task % n_parts;
    task /= n_parts;
    x += (size_t)(task / repeats) * x_stride, other += (size_t)(task / repeats) * other_stride;
    const int runs = (width + 31) / 32, token = PLACE_OF(task), n_scales = runs / RUNS_A_SCALE;
    const int first = n_scales * part / n_parts * RUNS_A_SCALE, end = n_scales * (part + 1) / n_parts * RUNS_A_SCALE;
    global ActivationBlock *run = (global ActivationBlock *)out + ((size_t)(token / tile) * runs + first) * tile + token % tile;
    float factor = 1;
    if (function == RMS_NORM) {
        float16 squares = 0;
        NO_UNROLL for (int at = 0; at < width; at += 16) {
            float16 values = load_masked(x, at, width);
            squares = fma(values, values, squares);
        }
        factor = 1 / sqrt(sum16(squares) / width + epsilon);
    }
    NO_UNROLL for (int at = 32 * first; at < 32 * end; at += 32 * RUNS_A_SCALE) {
        float16 values[2 * RUNS_A_SCALE], peaks = 0;
        _Pragma("unroll 2") for (int i = 0; i < 2 * RUNS_A_SCALE; i++) {
            float16 value = load_masked(x, at + 16 * i, width);
            if (function == RMS_NORM) value *= factor * load_masked(other, at + 16 * i, width);
            else if (function != IDENTITY) value = gated(function, value, load_masked(other, at + 16 * i, width));
            values[i] = value, peaks = MAX(peaks, fabs(value));
        }
        const float peak = max16(peaks);
        NO_UNROLL for (int i = 0; i < RUNS_A_SCALE; i++, run += tile) put_run(run, values + 2 * i, peak);
    }
}
