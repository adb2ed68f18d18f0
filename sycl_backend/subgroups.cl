// GPU kernels get this file after prelude.cl. It holds sub-group helpers, and ways to steer Intel's GPU compiler.
//
// A sub-group is what CUDA calls a warp. It is LANES work-items wide, so one 32-bit value fills exactly one register.
//
// Constants from Python (sycl_backend/program.py):
//   LANES   the number of work-items in a sub-group, 8 or 16
//   ON_GPU  the device really is a GPU; tests also run these kernels on a CPU
#define WORK_GROUP_SIZE(items) __attribute__((intel_reqd_sub_group_size(LANES), reqd_work_group_size(items, 1, 1)))
#define LANE ((int)get_sub_group_local_id())
#define SUB_GROUP ((int)get_sub_group_id())
#define LOCAL_ID (SUB_GROUP * LANES + LANE)
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)

// A TASK kernel is written for one task, and each work-item runs one.
// In one that works on rows, THREADS_PER_ROW neighbouring tasks share one row. On a GPU they are one sub-group.
#define THREADS_PER_ROW LANES
#define THREAD_IN_ROW LANE
#define row_reduce_sum sub_group_reduce_add
#define row_reduce_max sub_group_reduce_max

// REPEAT is `for (int i = 0; i < count; i++) statement`, unrolled by the preprocessor. Intel's GPU compiler can lose
// the hint to unroll a long loop, and then keeps the arrays that the loop indexes in memory.
//
// It has 16 steps, and a larger constant count is a compile error. A count that is a function's parameter cannot be
// checked, so that function must see to the limit itself.
#define STEP(i, value, count, statement) \
    {                                    \
        const int i = value;             \
        if (i < (count)) {               \
            statement;                   \
        }                                \
    }
#define FOUR_STEPS(i, first, count, statement) \
    STEP(i, first, count, statement)           \
    STEP(i, first + 1, count, statement)       \
    STEP(i, first + 2, count, statement)       \
    STEP(i, first + 3, count, statement)
#define CHECK_REPEAT_COUNT(count) \
    _Static_assert(__builtin_constant_p(count) ? (count) <= 16 : 1, "REPEAT has at most 16 steps")
#define REPEAT(i, count, statement)         \
    {                                       \
        CHECK_REPEAT_COUNT(count);          \
        FOUR_STEPS(i, 0, count, statement)  \
        FOUR_STEPS(i, 4, count, statement)  \
        FOUR_STEPS(i, 8, count, statement)  \
        FOUR_STEPS(i, 12, count, statement) \
    }

// This is REPEAT on a GPU. On a CPU it is a loop, because that compiler would take minutes over so much code.
#if ON_GPU
#define ON_GPU_REPEAT REPEAT
#else
#define ON_GPU_REPEAT(i, count, statement)  \
    {                                       \
        CHECK_REPEAT_COUNT(count);          \
        NO_UNROLL                           \
        for (int i = 0; i < (count); i++) { \
            statement;                      \
        }                                   \
    }
#endif

// This is a zero that the compiler cannot see through, made from any run-time number from 0 to 2^30 - 1.
// The GPU compiler can lose the hint not to unroll a loop, and it hoists all it can out of one until registers spill.
// It does neither with code that depends on this zero.
#define OPAQUE_ZERO(small) ((small) >> 30)

// These two reduce over each cluster of `size` neighbouring lanes, a power of two. Every lane gets the result.
INLINE float cluster_sum(float x, const int size) {
    UNROLL
    for (int span = 1; span < size; span *= 2) {
        x += intel_sub_group_shuffle_xor(x, span);
    }
    return x;
}

INLINE float cluster_max(float x, const int size) {
    UNROLL
    for (int span = 1; span < size; span *= 2) {
        x = fmax(x, intel_sub_group_shuffle_xor(x, span));
    }
    return x;
}

// dot4 is dp4a: it adds to `sum` the four products of the signed bytes of `a` and `b`.
#if ON_GPU
// The builtin is named, because Intel's compiler does not recognize the plain form once the bytes have been masked.
int __builtin_IB_dp4a_ss(int sum, int a, int b, bool saturate) __attribute__((const));

INLINE int dot4(int sum, int a, int b) {
    return __builtin_IB_dp4a_ss(sum, a, b, false);
}
#else
// Inlining this emulation hundreds of times would keep the CPU's compiler busy for minutes.
NOINLINE int dot4(int sum, int a, int b) {
    UNROLL
    for (int shift = 0; shift < 32; shift += 8) {
        sum += (a << shift >> 24) * (b << shift >> 24);
    }
    return sum;
}
#endif

// Rounds 16 floats to FP16, and packs two into each word.
INLINE int8 to_halves(float16 x) {
    return as_int8(convert_half16(x));
}
