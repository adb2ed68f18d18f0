// Some rows of interleaved weights as oneDNN takes them: [tile][row][column], in FP16 or as signed integers of
// WEIGHT_BITS. Integers are the format's codes less ZERO_CODE, with scales in [tile][group][row]. With MINIMUMS, what
// remains of each bias goes to [tile][group][2][row], as a half and the half that its rounding left over.
// A task is SPAN runs of one row. Neighbouring tasks take neighbouring rows, and so read whole cache lines.
#define GROUPS_IN_RUN (32 / VALUES_PER_SCALE)

#if WEIGHT_BITS < 16
// Four codes. The top bit of each byte keeps a borrow from its neighbour.
INLINE uint centred(block_t block, int run, int word) {
    const uint four = codes(block, run, word);
    return SIGNED_CODES ? four : ((four | 0x80808080u) - ZERO_CODE * 0x01010101u) ^ 0x80808080u;
}

// The first of each two codes takes a byte's low half.
INLINE uint as_nibbles(uint four) {
    const uint low = four & 0x0f0f0f0fu, pairs = low | low >> 4;
    return (pairs & 0xffu) | (pairs >> 8 & 0xff00u);
}

INLINE void put_codes(block_t block, int run, global uint4 *out) {
    uint8 words;
    UNROLL for (int i = 0; i < 8; i++) words[i] = WEIGHT_BITS == 4 ? as_nibbles(centred(block, run, i)) : centred(block, run, i);
    if (WEIGHT_BITS == 4) out[0] = words.even | words.odd << 16;
    else out[0] = words.lo, out[1] = words.hi;
}

INLINE void put_factors(block_t block, int run, int part, size_t group, int row, int n_rows, global uchar *scales, global half *minimums) {
    const float step = scale(block, run, part);
    if (HALF_SCALES) vstore_half_rte(step, group * n_rows + row, (global half *)scales);
    else ((global float *)scales)[group * n_rows + row] = step;
#if MINIMUMS
    const float minimum = fma(step, (float)ZERO_CODE, bias(block, run, part));
    const float upper = as_float(as_uint(minimum) & 0xffffe000u);
    vstore_half_rte(upper, 2 * group * n_rows + row, minimums);
    vstore_half_rte(minimum - upper, (2 * group + 1) * n_rows + row, minimums);
#endif
}
#endif

TASK void stage_weights(int task, global const uchar *slab, int columns, CHUNK_PARAMETERS, global uchar *weights, global uchar *weight_scales,
                        global half *minimums) {
    const int runs = columns / 32, spans = (runs + SPAN - 1) / SPAN, first = task / LANES % spans * SPAN;
    const int staged = task / LANES / spans * LANES + task % LANES, tile = staged / n_rows, row = staged % n_rows;
    const int slab_row = SLAB_ROW(tile, row);
    if (!IN_SLAB(slab_row)) return;
    const block_t start = row_start(slab, slab_row, columns);
    NO_UNROLL for (int run = first; run < min(first + SPAN, runs); run++) {
        global uchar *out = weights + ((size_t)staged * runs + run) * (4 * WEIGHT_BITS);
#if WEIGHT_BITS == 16
        NO_UNROLL for (int i = 0; i < 2; i++) vstorea_half16_rte(dequantize16(start, 2 * run + i), i, (global half *)out);
#else
        const block_t block = next_block(start, run / (BLOCK_SIZE / 32));
        put_codes(block, run % (BLOCK_SIZE / 32), (global uint4 *)out);
        UNROLL for (int part = 0; part < GROUPS_IN_RUN; part++)
            put_factors(block, run % (BLOCK_SIZE / 32), part, ((size_t)tile * runs + run) * GROUPS_IN_RUN + part, row, n_rows, weight_scales, minimums);
#endif
    }
}
