// Every program starts with this file. It holds the attributes and the small math functions that all kernels share.
//
// Constants from Python (sycl_backend/program.py):
//   LANES       the number of floats in a CPU vector, or of work-items in a sub-group
//   GPU_FAMILY  the kernels are those written for GPUs, although tests also run them on a CPU
//   ON_GPU      the device really is a GPU
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
// Quantization must round as ggml does, so a multiply and an add are fused only where the code says fma.
#pragma OPENCL FP_CONTRACT OFF

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))
// This marks a kernel that does one of many independent tasks. Python generates the entry point that calls it.
#define TASK INLINE
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("clang loop unroll(disable) vectorize(disable) interleave(disable)")
#define ALIGNED __attribute__((aligned(64)))

// CONCAT expands its arguments before it joins them, so CONCAT(float, LANES) is float8 or float16.
#define PASTE(a, b) a##b
#define CONCAT(a, b) PASTE(a, b)
#define ROUND_UP(value, step) (((value) + (step) - 1) / (step) * (step))

// fmax and fmin cost three instructions on x86, because of rules about NaN that no kernel needs.
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define MIN(a, b) ((a) < (b) ? (a) : (b))

#define LOG2_E 1.44269504f
#define LN_2 0.69314718f
// This is 1.5 * 2^23. Adding it to a float below 2^22 leaves the nearest integer in the low bits of the sum.
#define ROUNDING_MAGIC 12582912.0f
#define IOTA16 ((int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15))

// These four functions reduce the elements of one vector to their sum or their maximum.
INLINE float sum8(float8 x) {
    float4 four = x.lo + x.hi;
    float2 two = four.lo + four.hi;
    return two.lo + two.hi;
}

INLINE float sum16(float16 x) {
    return sum8(x.lo + x.hi);
}

INLINE float max8(float8 x) {
    float4 four = MAX(x.lo, x.hi);
    float2 two = MAX(four.lo, four.hi);
    return MAX(two.lo, two.hi);
}

INLINE float max16(float16 x) {
    return max8(MAX(x.lo, x.hi));
}

// exp2_8 and exp2_16 compute 2^x with a relative error of 2e-7, for x up to 127. A polynomial gives 2^fraction, and
// the whole part is added to its exponent bits. Results stop at 2^-100, which keeps slow denormals out of later sums.
#define DEFINE_EXP2(n)                                                                    \
    INLINE float##n exp2_##n(float##n x) {                                                \
        x = MAX(x, (float##n)(-100.0f));                                                  \
        float##n whole = x + ROUNDING_MAGIC;                                              \
        float##n fraction = x - (whole - ROUNDING_MAGIC);                                 \
        float##n power = fma((float##n)1.3266971e-3f, fraction, (float##n)9.6754599e-3f); \
        power = fma(power, fraction, (float##n)5.5507425e-2f);                            \
        power = fma(power, fraction, (float##n)0.24022122f);                              \
        power = fma(power, fraction, (float##n)0.69314694f);                              \
        power = fma(power, fraction, (float##n)1.0000001f);                               \
        return as_float##n(as_int##n(power) + (as_int##n(whole) << 23));                  \
    }
DEFINE_EXP2(8)
DEFINE_EXP2(16)

INLINE float16 sigmoid16(float16 x) {
    return 1 / (1 + exp2_16(MIN(-LOG2_E * x, (float16)126)));
}

// softcap8 and softcap16 compute cap * tanh(score / cap) to 2e-6, in whatever unit the score and the cap share.
// tanh(x) / x is a minimax ratio of two cubics in x^2, which is valid for |x| up to 7.
#define DEFINE_SOFTCAP(n)                                                                              \
    INLINE float##n softcap##n(float##n score, float cap) {                                            \
        score = MAX(score, (float##n)(-7 * cap));                                                      \
        score = MIN(score, (float##n)(7 * cap));                                                       \
        float##n x = score * (1 / cap);                                                                \
        float##n square = x * x;                                                                       \
        float##n numerator = fma(fma(square, 4.02316394e-6f, 2.29969477e-3f), square, 0.123301293f);   \
        float##n denominator = fma(fma(square, 1.44658167e-4f, 2.11840422e-2f), square, 0.456629387f); \
        return score * fma(numerator, square, 1.0f) / fma(denominator, square, 1.0f);                  \
    }
DEFINE_SOFTCAP(8)
DEFINE_SOFTCAP(16)

INLINE float power_of_two(int exponent) {
    return as_float((exponent + 127) << 23);
}

// Returns the exponent e for which peak * 2^e lies between 2^13 and 2^14, clamped to [lowest, highest].
// At that scale FP16 holds the peak, and every value that matters beside it. 140 is 13 plus FP32's exponent bias.
INLINE int fp16_scale_exponent(float peak, int lowest, int highest) {
    return clamp(140 - (int)(as_uint(peak) >> 23), lowest, highest);
}

// Loads 16 floats from row[index] on. Those at `count` and past it are not read, and are zero in the result.
// A GPU must unroll the loop over the tail, since a vector with a variable index cannot stay in its registers.
INLINE float16 load_masked(global const float *row, int index, int count) {
    if (index + 16 <= count) {
        return vload16(0, row + index);
    }
    float16 tail = 0;
#if GPU_FAMILY
    UNROLL
    for (int i = 0; i < 15; i++) {
        if (index + i < count) {
            tail[i] = row[index + i];
        }
    }
#else
    NO_UNROLL
    for (int i = 0; index + i < count; i++) {
        tail[i] = row[index + i];
    }
#endif
    return tail;
}

// Stores 16 floats from row[index] on, except those at `count` and past it.
INLINE void store_masked(float16 values, global float *row, int index, int count) {
    if (index + 16 <= count) {
        vstore16(values, 0, row + index);
        return;
    }
#if GPU_FAMILY
    UNROLL
    for (int i = 0; i < 15; i++) {
        if (index + i < count) {
            row[index + i] = values[i];
        }
    }
#else
    NO_UNROLL
    for (int i = 0; index + i < count; i++) {
        row[index + i] = values[i];
    }
#endif
}
