// 2D block loads and prefetch, by cl_intel_subgroup_2d_block_io, and their plain twins. Both see a stretch of memory
// as a surface one cache line wide. Its start must be aligned to a line, and it has from 1 to 2^24 of them.
#define LINE 64
#define LINES_FOR(bytes) (((bytes) + LINE - 1) / LINE)
typedef struct { global uchar *start; int n_lines; } Lines;

// The lines that hold `count` bytes from `start` on.
INLINE Lines lines_of(global const uchar *start, uint count) {
    const uint before = (size_t)start % LINE;
    return (Lines){(global uchar *)start - before, LINES_FOR(before + count)};
}

// Asks for at least `count` lines to be brought into L1. Those past the end are passed over. The twin does nothing.
INLINE void prefetch_lines(Lines lines, int first, const int count) {
#if ON_GPU && BLOCK_2D
#define PREFETCH(n, at) intel_sub_group_2d_block_prefetch_32b_##n##r16x1c(lines.start, LINE, lines.n_lines, LINE, (int2)(0, first + at))
    const int whole = count / 32 * 32;
    REPEAT(i, count / 32, PREFETCH(32, 32 * i));
    if (count > whole + 16) PREFETCH(32, whole);
    else if (count > whole + 8) PREFETCH(16, whole);
    else if (count > whole + 4) PREFETCH(8, whole);
    else if (count > whole) PREFETCH(4, whole);
#endif
}

#if BLOCK_2D
// `count` lines of halves, 16 or 32. A lane gets its one of the first 16 halves of each line, and then of the second 16.
INLINE void load_lines(Lines lines, int first, const int count, ushort *halves) {
#if ON_GPU
    if (count == 16) intel_sub_group_2d_block_read_16b_16r16x2c(lines.start, LINE, lines.n_lines, LINE, (int2)(0, first), halves);
    if (count == 32) intel_sub_group_2d_block_read_16b_32r16x2c(lines.start, LINE, lines.n_lines, LINE, (int2)(0, first), halves);
#else
    // A start that is not aligned must give wrong results here too.
    global const ushort *start = (global const ushort *)lines_of(lines.start, 0).start;
    NO_UNROLL for (int i = 0; i < 2 * count; i++) {
        const int line = first + i % count;
        halves[i] = line < lines.n_lines ? start[32 * line + i / count * 16 + LANE] : 0;
    }
#endif
}
#endif
