// The 2D block loads and prefetches (cl_intel_subgroup_2d_block_io) of the GPU matmul kernels, and their emulation.
//
// Those instructions read a rectangle of a 2D surface. Here a surface is a stretch of memory, seen as one cache line
// wide. Its start must be aligned to a line, and it has from 1 to 2^24 lines.
//
// Constants from Python: BLOCK_2D (the device has the instructions) and ON_GPU (they are real, and not emulated).
#define LINE_BYTES 64
#define LINES_FOR(bytes) (((bytes) + LINE_BYTES - 1) / LINE_BYTES)

typedef struct {
    global uchar *start;
    int n_lines;
} Lines;

// Returns the lines that hold `n_bytes` from `start` on.
INLINE Lines lines_of(global const uchar *start, uint n_bytes) {
    const uint misalignment = (size_t)start % LINE_BYTES;
    return (Lines){(global uchar *)start - misalignment, LINES_FOR(misalignment + n_bytes)};
}

// The number of lines, 4, 8, 16 or 32, is a part of the instruction's name.
#define PREFETCH_2D(count, lines, first)                                                                          \
    intel_sub_group_2d_block_prefetch_32b_##count##r16x1c((lines).start, LINE_BYTES, (lines).n_lines, LINE_BYTES, \
                                                          (int2)(0, first))

// Asks for at least `count` lines to be brought into L1. Those past the end are ignored. Without the instructions, it
// does nothing.
INLINE void prefetch_lines(Lines lines, int first, const int count) {
#if ON_GPU && BLOCK_2D
    REPEAT(i, count / 32, PREFETCH_2D(32, lines, first + 32 * i));
    const int done = count / 32 * 32;
    if (count > done + 16) {
        PREFETCH_2D(32, lines, first + done);
    } else if (count > done + 8) {
        PREFETCH_2D(16, lines, first + done);
    } else if (count > done + 4) {
        PREFETCH_2D(8, lines, first + done);
    } else if (count > done) {
        PREFETCH_2D(4, lines, first + done);
    }
#endif
}

#if BLOCK_2D
// Loads `count` lines of 32 FP16 values, where `count` is 16 or 32. Lane l gets value l of each line in `halves`, and
// after those value 16 + l of each line.
INLINE void load_lines(Lines lines, int first, const int count, ushort *halves) {
#if ON_GPU
    const int2 origin = (int2)(0, first);
    if (count == 16) {
        intel_sub_group_2d_block_read_16b_16r16x2c(lines.start, LINE_BYTES, lines.n_lines, LINE_BYTES, origin, halves);
    }
    if (count == 32) {
        intel_sub_group_2d_block_read_16b_32r16x2c(lines.start, LINE_BYTES, lines.n_lines, LINE_BYTES, origin, halves);
    }
#else
    // The start is rounded down, so that one that is not aligned gives wrong results in the emulation too.
    global const ushort *start = (global const ushort *)lines_of(lines.start, 0).start;
    NO_UNROLL
    for (int i = 0; i < 2 * count; i++) {
        const int line = first + i % count;
        halves[i] = line < lines.n_lines ? start[32 * line + i / count * 16 + LANE] : 0;
    }
#endif
}
#endif
