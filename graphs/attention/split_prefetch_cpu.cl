// How split_keys_cpu.cl and split_values_cpu.cl prefetch the K or V of the next BLOCK_N keys while they multiply. They
// count `offset` in bytes, as if those rows lay one after another, and ask for a cache line or for a span of `n_bytes`.
//
// Constants from Python:
//   SCATTERED   0 if the rows do lie so, and 1 if each has an address of its own

#if SCATTERED
typedef global const uchar *const *NextRows;

INLINE void prefetch_line(NextRows rows, const uint row_bytes, uint offset) {
    PREFETCH_L2(rows[offset / row_bytes] + offset % row_bytes);
}

// This takes the rows that start in the span whole, which saves a division for each line.
INLINE void prefetch_span(NextRows rows, const uint row_bytes, uint offset, const uint n_bytes) {
    const uint first = (offset + row_bytes - 1) / row_bytes;
    UNROLL
    for (uint i = 0; i * row_bytes < n_bytes; i++) {
        if (n_bytes % row_bytes == 0 || (first + i) * row_bytes < offset + n_bytes) {
            global const uchar *row = rows[first + i];
            UNROLL
            for (int line = 0; line < row_bytes; line += 64) {
                PREFETCH_L2(row + line);
            }
        }
    }
}
#else
typedef global const uchar *NextRows;

INLINE void prefetch_line(NextRows first_row, const uint row_bytes, long offset) {
    PREFETCH_L2(first_row + offset);
}

INLINE void prefetch_span(NextRows first_row, const uint row_bytes, long offset, const uint n_bytes) {
    UNROLL
    for (int line = 0; line < n_bytes; line += 64) {
        PREFETCH_L2(first_row + offset + line);
    }
}
#endif
