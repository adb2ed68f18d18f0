// Words and small functions that every kernel may use. LANES is the device's vector width.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
// Quantization must round as ggml does, so a multiply and an add are fused only where the code says fma.
#pragma OPENCL FP_CONTRACT OFF

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))
#define TASK INLINE
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("clang loop unroll(disable) vectorize(disable) interleave(disable)")
#define ALIGNED __attribute__((aligned(64)))
#define PASTE(a, b) a##b
#define CONCAT(a, b) PASTE(a, b)
#define ROUND_UP(value, step) (((value) + (step) - 1) / (step) * (step))

// fmax and fmin cost three instructions on x86, for rules about NaN that no kernel needs.
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define MIN(a, b) ((a) < (b) ? (a) : (b))

#define LOG2_E 1.44269504f
#define LN_2 0.69314718f
// Adding this leaves a float below 2^22, rounded to the nearest integer, in the low bits of the sum.
#define ROUNDING_MAGIC 12582912.0f
#define IOTA16 ((int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15))

#define REDUCTION(name, combine)                                                        \
    INLINE float name##8(float8 x) {                                                    \
        float4 four = combine(x.lo, x.hi);                                              \
        float2 two = combine(four.lo, four.hi);                                         \
        return combine(two.lo, two.hi);                                                 \
    }                                                                                   \
    INLINE float name##16(float16 x) { return name##8(combine(x.lo, x.hi)); }
#define PLUS(a, b) ((a) + (b))
REDUCTION(sum, PLUS)
REDUCTION(max, MAX)

// 2^x to 2e-7 for x up to 127. Results stop at 2^-100, which keeps slow denormals out of the sums that follow.
#define EXP2(n)                                                                         \
    INLINE float##n exp2_##n(float##n x) {                                              \
        x = MAX(x, (float##n)(-100.0f));                                             \
        float##n whole = x + ROUNDING_MAGIC, f = x - (whole - ROUNDING_MAGIC);                        \
        float##n p = fma((float##n)1.3266971e-3f, f, (float##n)9.6754599e-3f);          \
        p = fma(fma(p, f, (float##n)5.5507425e-2f), f, (float##n)0.24022122f);          \
        p = fma(fma(p, f, (float##n)0.69314694f), f, (float##n)1.0000001f);             \
        return as_float##n(as_int##n(p) + (as_int##n(whole) << 23));                    \
    }
EXP2(8)
EXP2(16)

INLINE float16 sigmoid16(float16 x) { return 1 / (1 + exp2_16(MIN(-LOG2_E * x, (float16)126))); }

// cap * tanh(score / cap) to 2e-6, in whatever unit both share: a minimax ratio of cubics in the square, out to 7.
#define SOFTCAP(n)                                                                                        \
    INLINE float##n softcap##n(float##n score, float cap) {                                                \
        score = MAX(score, (float##n)(-7 * cap));                                                      \
        score = MIN(score, (float##n)(7 * cap));                                                      \
        float##n x = score * (1 / cap), s = x * x;                                                        \
        float##n above = fma(fma(s, 4.02316394e-6f, 2.29969477e-3f), s, 0.123301293f);                    \
        float##n below = fma(fma(s, 1.44658167e-4f, 2.11840422e-2f), s, 0.456629387f);                    \
        return score * fma(above, s, 1.0f) / fma(below, s, 1.0f);                                         \
    }
SOFTCAP(8)
SOFTCAP(16)

INLINE float power_of_two(int exponent) { return as_float((exponent + 127) << 23); }
// The power of two that brings `peak` to between 2^13 and 2^14, where FP16 holds all that matters beside it.
INLINE int fp16_scale_exponent(float peak, int lowest, int highest) { return clamp(140 - (int)(as_uint(peak) >> 23), lowest, highest); }

// Sixteen floats from `index` on, with zeros in place of those at `count` and past it, which are not read.
// A GPU must unroll the tail, since an array with a variable index cannot stay in its registers.
#if GPU_FAMILY
#define EACH_OF_TAIL UNROLL for (int i = 0; i < 15; i++) if (index + i < count)
#else
#define EACH_OF_TAIL NO_UNROLL for (int i = 0; index + i < count; i++)
#endif
INLINE float16 load_masked(global const float *row, int index, int count) {
    if (index + 16 <= count) return vload16(0, row + index);
    float16 tail = 0;
    EACH_OF_TAIL tail[i] = row[index + i];
    return tail;
}

INLINE void store_masked(float16 values, global float *row, int index, int count) {
    if (index + 16 <= count) return vstore16(values, 0, row + index);
    EACH_OF_TAIL row[index + i] = values[i];
}
