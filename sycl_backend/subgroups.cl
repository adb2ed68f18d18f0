// The gpu family's sub-groups. One is LANES work-items wide, which makes a 32-bit value exactly one register.
#define IN_GROUPS(items) __attribute__((intel_reqd_sub_group_size(LANES), reqd_work_group_size(items, 1, 1)))
#define LANE ((int)get_sub_group_local_id())
#define SUB_GROUP ((int)get_sub_group_id())
#define ITEM (SUB_GROUP * LANES + LANE)
#define SYNC barrier(CLK_LOCAL_MEM_FENCE)

// Over each `team` neighbouring lanes, a power of two. All of them get the result.
INLINE float team_sum(float x, const int team) {
    UNROLL for (int span = 1; span < team; span *= 2) x += intel_sub_group_shuffle_xor(x, span);
    return x;
}
INLINE float team_largest(float x, const int team) {
    UNROLL for (int span = 1; span < team; span *= 2) x = fmax(x, intel_sub_group_shuffle_xor(x, span));
    return x;
}

// Four products of signed bytes. Intel's compiler makes one dp4a of this form.
INLINE int dot4(int sum, char4 a, char4 b) { return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

// The power of two that brings `peak` to between 2^13 and 2^14, where FP16 holds all that matters beside it.
INLINE int half_shift(float peak, int lowest, int highest) { return clamp(140 - (int)(as_uint(peak) >> 23), lowest, highest); }
INLINE int8 to_halves(float16 x) { return as_int8(convert_half16(x)); }
