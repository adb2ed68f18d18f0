// How split_keys_cpu.cl and split_values_cpu.cl prefetch the K or V of the next BLOCK_N keys while they multiply. They
// count `offset` in bytes, as if those rows lay one after another.
//
// Constants from Python:
//   SCATTERED   0 if the rows do lie so, and 1 if each has an address of its own

#if SCATTERED
typedef global const uchar *const *NextRows;

INLINE void prefetch_next(NextRows rows, const uint row_bytes, uint offset) {
    PREFETCH_L2(rows[offset / row_bytes] + offset % row_bytes);
}
#else
typedef global const uchar *NextRows;

INLINE void prefetch_next(NextRows first_row, const uint row_bytes, long offset) {
    PREFETCH_L2(first_row + offset);
}
#endif
