// Finds values that are not finite, which quantizing or a clamp would otherwise turn into plausible ones.
#if CODE_BITS
// Quantized weights are finite if their scales are. A task is one block of LANES rows.
TASK void check_scales(int task, global const uchar *slab, global int *found) {
    float zero = 0;
    NO_UNROLL for (int lane = 0; lane < LANES; lane++) {
        const block_t block = {slab + (size_t)task * GROUP_BLOCK_BYTES, lane};
        zero += 0 * scale(block, 0, 0);
#if !SIGNED_CODES
        zero += 0 * bias(block, 0, 0);
#endif
    }
    if (zero != 0) *found = 1;
}
#else
// Floats of any width, in rows of `n_words`. A float is too large if adding `addend` to its bits under `mask` carries
// into its sign bit. A task is 64 words.
TASK void check_floats(int task, global const uint *words, int n_words, long stride, int mask, int addend, global int *found) {
    const int tasks_in_row = (n_words + 63) / 64, first = task % tasks_in_row * 64, end = min(first + 64, n_words);
    words += task / tasks_in_row * stride;
    uint16 carried = 0;
    int at = first;
    NO_UNROLL for (; at + 16 <= end; at += 16) carried |= (vload16(0, words + at) & (uint)mask) + (uint)addend;
    NO_UNROLL for (; at < end; at++) carried.s0 |= (words[at] & mask) + addend;
    if (any((carried & ~(uint)mask) != 0)) *found = 1;
}
#endif
