// Applies `function` to a row and writes it as a matmul's operand. A task is one of `n_parts` of a token.
// `other` is the norm's weight, or the row that a gate multiplies.
INLINE void put_run(global Run *run, const float16 *x) {
#if OPERAND == FLOATS
    UNROLL for (int i = 0; i < 2; i++) vstore16(x[i], i, run->words);
#elif OPERAND == BFLOATS
    UNROLL for (int i = 0; i < 2; i++) vstore16(convert_ushort16(to_bfloats(x[i])).s021346578a9bcedf, i, (global ushort *)run->words);
#else
    const float top_code = OPERAND == SHORTS ? 32767 : 127;
    float peak = largest16(LARGER(fabs(x[0]), fabs(x[1]))), step = peak * (1 / top_code);
    float inverse = peak > 1e-30f ? top_code / peak : 0, sums[2];
    UNROLL for (int i = 0; i < 2; i++) {
        float16 rounded = fma(x[i], (float16)inverse, (float16)ROUNDER);
#if OPERAND == SHORTS
        vstore16(convert_short16(as_int16(rounded)).s021346578a9bcedf, i, (global short *)run->words);
#else
        vstore16(convert_char16(as_int16(rounded)), i, (global char *)run->words);
#endif
        run->part_sums[i] = sums[i] = sum16(rounded - ROUNDER) * step;
    }
    run->scale = step, run->sum = sums[0] + sums[1];
#endif
}

TASK void rowwise(int task, global const float *x, int x_stride, int width, int function, global const float *other,
                  int other_stride, float epsilon, global uchar *out, int tile, int n_parts, PLACING_PARAMETERS) {
    const int part = task % n_parts;
    task /= n_parts;
    x += (size_t)(task / repeats) * x_stride, other += (size_t)(task / repeats) * other_stride;
    const int runs = (width + 31) / 32, token = PLACE_OF(task), first = runs * part / n_parts, end = runs * (part + 1) / n_parts;
    global Run *run = (global Run *)out + ((size_t)(token / tile) * runs + first) * tile + token % tile;
    float factor = 1;
    if (function == RMS_NORM) {
        float16 squares = 0;
        ROLLED for (int at = 0; at < width; at += 16) {
            float16 values = load_within(x, at, width);
            squares = fma(values, values, squares);
        }
        factor = 1 / sqrt(sum16(squares) / width + epsilon);
    }
    ROLLED for (int at = 32 * first; at < 32 * end; at += 32, run += tile) {
        float16 values[2];
        UNROLL for (int i = 0; i < 2; i++) {
            float16 value = load_within(x, at + 16 * i, width);
            if (function == RMS_NORM) value *= factor * load_within(other, at + 16 * i, width);
            else if (function != IDENTITY) value = gated(function, value, load_within(other, at + 16 * i, width));
            values[i] = value;
        }
        put_run(run, values);
    }
}
