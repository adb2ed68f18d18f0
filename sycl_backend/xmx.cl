// matrix_mad adds A (8 x 16) times B (16 x LANES), both FP16, to 8 x LANES sums in f32. The layout is that of
// cl_intel_subgroup_matrix_multiply_accumulate: a lane holds one column of B and of the sums, and its 16 / LANES
// neighbouring values of each row of A. In memory an A is 128 halves, row after row, whatever LANES is.
#if LANES == 16
typedef short8 xmx_a_t;
typedef ushort xmx_a_word_t;
#define READ_A(at) as_short8(intel_sub_group_block_read_us8(at))
#else
typedef int8 xmx_a_t;
typedef uint xmx_a_word_t;
#define READ_A(at) as_int8(intel_sub_group_block_read8(at))
#endif

#if ON_GPU  // cl_intel_subgroup_local_block_io, which older compilers have but do not declare
uint8 __attribute__((overloadable)) intel_sub_group_block_read8(local const uint *at);
ushort8 __attribute__((overloadable)) intel_sub_group_block_read_us8(local const ushort *at);
#endif

INLINE xmx_a_t load_global_a(global const ushort *halves) { return READ_A((global const xmx_a_word_t *)halves); }
INLINE xmx_a_t load_local_a(local const ushort *halves) {
    local const xmx_a_word_t *at = (local const xmx_a_word_t *)halves;
#if ON_GPU
    return READ_A(at);
#else
    at += LANE;
    return (xmx_a_t)(at[0], at[LANES], at[2 * LANES], at[3 * LANES], at[4 * LANES], at[5 * LANES], at[6 * LANES], at[7 * LANES]);
#endif
}

#if ON_GPU && XMX
float8 __attribute__((overloadable)) intel_sub_group_f16_f16_matrix_mad_k16(xmx_a_t a, int8 b, float8 sums);
INLINE float8 matrix_mad(xmx_a_t a, int8 b, float8 sums) { return intel_sub_group_f16_f16_matrix_mad_k16(a, b, sums); }
#else
// The plain twin. On a GPU, reading a fixed lane is a way of addressing a register, and costs no instruction.
#if LANES == 16
INLINE float row_times(short own, float16 column, float sum) {
    const float value = as_half(own);
    REPEAT(k, 16, sum = fma(sub_group_broadcast(value, k), column[k], sum));
    return sum;
}
#else
INLINE float row_times(int own, float16 column, float sum) {
    const float2 pair = convert_float2(as_half2(own));
    REPEAT(k, 16, sum = fma(sub_group_broadcast(pair[k % 2], k / 2), column[k], sum));
    return sum;
}
#endif

#if ON_GPU
INLINE
#else
NOINLINE
#endif
float8 matrix_mad(xmx_a_t a, int8 b, float8 sums) {
    const float16 column = convert_float16(as_half16(b));
    REPEAT(m, 8, sums[m % 8] = row_times(a[m % 8], column, sums[m % 8]));
    return sums;
}
#endif
