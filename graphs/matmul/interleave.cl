// Changes repacked weights of any format between groups of 8 interleaved rows and groups of 16 (see repack.py). A CPU
// and the card that it streams weights to may differ in that.
//
// A "wide" group of 16 rows takes the same bytes as the two "narrow" groups of its halves. A task moves one word of 8
// rows, or their extra bytes. Neighbouring tasks are neighbours in the wide layout, so a GPU moves whole cache lines.
// The kernel needs no constants from Python.
TASK void interleave(int task, global const uchar *source, global uchar *target, int n_blocks, int block_bytes,
                     int widens) {
    const uint n_words = block_bytes / 4;
    const uint extra_bytes = block_bytes % 4;
    const uint n_parts = n_words + (extra_bytes > 0);
    const uint half_index = task & 1;
    const uint part = (uint)task / 2 % n_parts;
    const uint wide_block = (uint)task / 2 / n_parts;
    const uint narrow_block = wide_block + (wide_block / n_blocks + half_index) * n_blocks;
    const uint part_bytes = part < n_words ? 32 : 8 * extra_bytes;
    const size_t narrow_at = (size_t)narrow_block * (8 * block_bytes) + 32 * part;
    const size_t wide_at = (size_t)wide_block * (16 * block_bytes) + 64 * part + half_index * part_bytes;
    global const uint *from = (global const uint *)(source + (widens ? narrow_at : wide_at));
    global uint *to = (global uint *)(target + (widens ? wide_at : narrow_at));
    if (part_bytes == 32) {
        vstore8(vload8(0, from), 0, to);
    } else if (part_bytes == 16) {
        vstore4(vload4(0, from), 0, to);
    } else {
        vstore2(vload2(0, from), 0, to);
    }
}
