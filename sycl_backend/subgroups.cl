// The gpu family's sub-groups. One is LANES work-items wide, which makes a 32-bit value exactly one register.
#define WORK_GROUP_SIZE(items) __attribute__((intel_reqd_sub_group_size(LANES), reqd_work_group_size(items, 1, 1)))
#define LANE ((int)get_sub_group_local_id())
#define SUB_GROUP ((int)get_sub_group_id())
#define LOCAL_ID (SUB_GROUP * LANES + LANE)
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)

// A crew is THREADS_PER_ROW neighbouring tasks of a TASK kernel that share one row: a sub-group.
#define THREADS_PER_ROW LANES
#define THREAD_IN_ROW LANE
#define row_reduce_sum sub_group_reduce_add
#define row_reduce_max sub_group_reduce_max

// Runs `statement` for i from 0 to `count`, at most 16. Intel's GPU compiler can lose the hint to unroll a long loop,
// and then keeps the arrays that it indexes in memory.
#define STEP(i, value, count, statement) { const int i = value; if (i < (count)) { statement; } }
#define FOUR_STEPS(i, at, count, statement) \
    STEP(i, at, count, statement) STEP(i, at + 1, count, statement) STEP(i, at + 2, count, statement) STEP(i, at + 3, count, statement)
#define REPEAT(i, count, statement) \
    { FOUR_STEPS(i, 0, count, statement) FOUR_STEPS(i, 4, count, statement) FOUR_STEPS(i, 8, count, statement) FOUR_STEPS(i, 12, count, statement) }

// The same on a GPU, and a loop on the CPU, whose compiler would take minutes over so much code.
#if ON_GPU
#define ON_GPU_REPEAT REPEAT
#else
#define ON_GPU_REPEAT(i, count, statement) { NO_UNROLL for (int i = 0; i < (count); i++) { statement; } }
#endif

// It can lose the hint to keep a loop rolled too, and it hoists all it can out of one, until registers spill. It does
// neither with what depends on this 0, made of any number from 0 to 2^30 that it cannot bound.
#define OPAQUE_ZERO(small) ((small) >> 30)

// Over each `team` neighbouring lanes, a power of two. All of them get the result.
INLINE float cluster_sum(float x, const int team) {
    UNROLL for (int span = 1; span < team; span *= 2) x += intel_sub_group_shuffle_xor(x, span);
    return x;
}
INLINE float cluster_max(float x, const int team) {
    UNROLL for (int span = 1; span < team; span *= 2) x = fmax(x, intel_sub_group_shuffle_xor(x, span));
    return x;
}

// Four products of signed bytes. Intel's compiler would not find dp4a in the plain form once codes are masked.
#if ON_GPU
int __builtin_IB_dp4a_ss(int sum, int a, int b, bool saturate) __attribute__((const));
INLINE int dot4(int sum, int a, int b) { return __builtin_IB_dp4a_ss(sum, a, b, false); }
#else
// Inlined hundreds of times, it would keep the CPU's compiler busy for minutes.
NOINLINE int dot4(int sum, int a, int b) {
    UNROLL for (int shift = 0; shift < 32; shift += 8) sum += (a << shift >> 24) * (b << shift >> 24);
    return sum;
}
#endif

INLINE int8 to_halves(float16 x) { return as_int8(convert_half16(x)); }
