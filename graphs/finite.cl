// The kernels that look for NaN and infinity, which quantizing or a clamp would otherwise turn into plausible values.
// Each sets `*found` to 1 if it finds one, and otherwise leaves it.
//
// Constants from Python:
//   CODE_BITS  0 builds check_floats. Anything else builds check_scales, after the reader of a quantized format, from
//              which SIGNED_CODES, GROUP_BLOCK_BYTES, block_t, scale and bias come

#if CODE_BITS
// Quantized weights are finite if their scales and biases are. The blocks of LANES rows are interleaved in
// GROUP_BLOCK_BYTES, and a task is one such group.
TASK void check_scales(int task, global const uchar *slab, global int *found) {
    // A block's other scales are small multiples of the same stored numbers, so checking the first is enough.
    // Zero times a finite number is zero, and zero times anything else is NaN.
    float zero_or_nan = 0;
    NO_UNROLL
    for (int lane = 0; lane < LANES; lane++) {
        const block_t block = {slab + (size_t)task * GROUP_BLOCK_BYTES, lane};
        zero_or_nan += 0 * scale(block, 0, 0);
#if !SIGNED_CODES
        zero_or_nan += 0 * bias(block, 0, 0);
#endif
    }
    if (zero_or_nan != 0) {
        *found = 1;
    }
}
#else
#define TASK_WORDS 64

// Checks floats of any width, in rows of `n_words` 32-bit words that start `stride` words apart. A task is TASK_WORDS
// of one row. A float is too large if adding `addend` to its bits under `mask` carries out of the mask.
TASK void check_floats(int task, global const uint *words, int n_words, long stride, int mask, int addend,
                       global int *found) {
    const int tasks_per_row = (n_words + TASK_WORDS - 1) / TASK_WORDS;
    const int first = task % tasks_per_row * TASK_WORDS;
    const int end = min(first + TASK_WORDS, n_words);
    words += task / tasks_per_row * stride;
    uint16 sums = 0;
    int i = first;
    NO_UNROLL
    for (; i + 16 <= end; i += 16) {
        sums |= (vload16(0, words + i) & (uint)mask) + (uint)addend;
    }
    NO_UNROLL
    for (; i < end; i++) {
        sums.s0 |= (words[i] & mask) + addend;
    }
    if (any((sums & ~(uint)mask) != 0)) {
        *found = 1;
    }
}
#endif
