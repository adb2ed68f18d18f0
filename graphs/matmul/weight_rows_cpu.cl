// How the CPU's matmul kernels reach their weights, which they take as groups of LANES interleaved rows (see
// dequant/interleaved.cl). Resident weights lie that way in memory.
//
// MAPPED weights lie in the model's file, row after row. A kernel transposes one span of a group onto its stack just
// before it multiplies that span, so the copy never leaves L1. A span is one block, or 32 columns of floating point.
// A group takes the same bytes in both layouts, so it starts at the same address.
//
// Constants from Python: MAPPED, and the format's BLOCK_SIZE, BLOCK_BYTES, EXTRA_AT, EXTRA_BYTES and CODE_BITS.
#define SPAN_SUBS (CODE_BITS ? BLOCK_SIZE / 32 : 1)
#define SPAN_BYTES (CODE_BITS ? BLOCK_BYTES : 32 * BLOCK_BYTES)
#define GROUP_SPAN_BYTES (LANES * SPAN_BYTES)

typedef struct {
    block_t start;         // The task's first group.
    int row_bytes;         // The bytes of one row in the file.
    global ulong *damage;  // It gets the address of mapped weights that are not finite. Loading checks all others.
} WeightRows;

INLINE WeightRows weight_rows(global const uchar *slab, int first_row, int columns, global ulong *damage) {
    const int row_bytes = columns / BLOCK_SIZE * BLOCK_BYTES;
    return (WeightRows){slab + (size_t)first_row * row_bytes, row_bytes, damage};
}

// This is room for one interleaved span.
typedef struct {
    vuint words[(SPAN_BYTES + 3) / 4];
} Span;

#if MAPPED
// A format's reader takes global pointers, and a CPU has only one address space.
INLINE block_t as_block(const void *memory) {
    return (block_t)(ulong)memory;
}

#if !CODE_BITS
// Returns lanes that are not zero where the 32 columns at `from` hold NaN or infinity.
INLINE vint interleave_span(global const uchar *from, int row_bytes, void *target) {
    uint *words = target;
    vuint carries = 0;
    NO_UNROLL
    for (int word = 0; word < SPAN_BYTES / 4; word += 4) {
        vuint four[4];
        transpose_words(from + 4 * word, row_bytes, four);
        UNROLL
        for (int i = 0; i < 4; i++) {
#if EXTRA_BYTES
            // A word has two or four columns, and each is a block of its own.
            EXTRA_SCALAR *columns = (EXTRA_SCALAR *)(words + (word + i) * LANES);
            UNROLL
            for (int j = 0; j < 4 / BLOCK_BYTES; j++) {
                store_lanes(__builtin_convertvector(four[i] >> (8 * BLOCK_BYTES * j), extra_t), columns + j * LANES);
            }
#else
            store_lanes(four[i], words + (word + i) * LANES);
#endif
            carries |= (four[i] & 0x7f7f7f7fu) + 0x01010101u;
        }
    }
    if (BLOCK_BYTES == 1) {
        // The reader of F8_E4M3 does not know NaN. That is a magnitude of all ones, and no other carries.
        return (carries & 0x80808080u) != 0;
    }
    // Zero times a finite number is zero, and zero times anything else is NaN.
    vfloat zero_or_nan[4] = {0};
    UNROLL
    for (int column = 0; column < 32; column++) {
        const vfloat value = float_value(next_block(as_block(words), column));
        zero_or_nan[column % 4] = fma(value, (vfloat)0, zero_or_nan[column % 4]);
    }
    return (zero_or_nan[0] + zero_or_nan[1]) + (zero_or_nan[2] + zero_or_nan[3]) != 0;
}
#else
// Returns lanes that are not zero where the block at `from` has a scale of NaN or infinity.
INLINE vint interleave_span(global const uchar *from, int row_bytes, void *target) {
    uint *words = target;
    const int n_words = BLOCK_BYTES / 4;
    global const uchar *first_word = from + (EXTRA_AT ? 0 : EXTRA_BYTES);
    NO_UNROLL
    for (int word = 0; word < n_words; word += 4) {
        // The last four words may overlap those before them, so that nothing past the block is read.
        const int at = min(word, n_words - 4);
        vuint four[4];
        transpose_words(first_word + 4 * at, row_bytes, four);
        UNROLL
        for (int i = 0; i < 4; i++) {
            store_lanes(four[i], words + (at + i) * LANES);
        }
    }
#if EXTRA_BYTES
    extra_t extras;
    UNROLL
    for (int lane = 0; lane < LANES; lane++) {
        extras[lane] = *(global const EXTRA_SCALAR *)(from + lane * row_bytes + EXTRA_AT);
    }
    store_lanes(extras, (EXTRA_SCALAR *)(words + n_words * LANES));
#endif
    // As in ../finite.cl, the first scale and bias stand for all.
    vfloat zero_or_nan = 0 * scale(as_block(words), 0, 0);
#if !SIGNED_CODES && !TWICE_ZERO_POINT
    zero_or_nan += 0 * bias(as_block(words), 0, 0);
#endif
    return zero_or_nan != 0;
}
#endif

// Interleaves the span that has sub-block `sub` of a group, and returns its first block.
INLINE block_t repack_span(WeightRows rows, int group, uint sub, void *target) {
    global const uchar *from = rows.start + (size_t)group * LANES * rows.row_bytes + sub / SPAN_SUBS * SPAN_BYTES;
    if (any(interleave_span(from, rows.row_bytes, target))) {
        *rows.damage = (ulong)from;
    }
    return as_block(target);
}

// A group is read as LANES streams, which are too short for the CPU's own prefetcher. So each sub-block prefetches its
// share of the group that comes `n_groups` later, from that group's first byte to its last.
INLINE void prefetch_later_group(WeightRows rows, int group, int n_groups, uint sub) {
    const int sub_bytes = GROUP_SPAN_BYTES / SPAN_SUBS;
    global const uchar *share = rows.start + (size_t)(group + n_groups) * LANES * rows.row_bytes + sub * sub_bytes;
    UNROLL
    for (int line = 0; line < sub_bytes; line += 64) {
        PREFETCH_L2(share + line);
    }
}
#endif

// Returns the first block of the span that has sub-block `sub` of a group. A loop over the sub-blocks from `first_sub`
// on passes the same `span` each time.
INLINE block_t span_for_panel(WeightRows rows, int group, uint sub, uint first_sub, Span *span) {
#if MAPPED
    prefetch_later_group(rows, group, GROUPS, sub);
    if (sub % SPAN_SUBS == 0 || sub == first_sub) {
        repack_span(rows, group, sub, span);
    }
    return as_block(span);
#else
    return rows.start + group * LANES * rows.row_bytes + sub / SPAN_SUBS * GROUP_SPAN_BYTES;
#endif
}
