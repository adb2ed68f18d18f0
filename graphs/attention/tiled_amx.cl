// The products of tiled_cpu.cl on AMX, which has none for shorts. A short is its signed high byte times 256 plus its
// unsigned low byte, so four products of bytes give the very same sums.

// Two words of shorts become a word of their low bytes and one of their high bytes.
INLINE void split_bytes(vint *first, vint *second) {
    const vint a = *first, b = *second;
    *first = (a & 0x00ff00ff) | (b & 0x00ff00ff) << 8, *second = (a >> 8 & 0x00ff00ff) | (b & ~0x00ff00ff);
}

// sums[c][r] = the sum over n of rows[n][r] times columns[c * count + n], for 16 columns. Along n, both hold 16 words of
// low bytes and then 16 of high ones.
INLINE void multiply_planes(const int count, const vint rows[][VECS], const int *columns, vfloat sums[][VECS]) {
    DECLARE_TILES;
    vint parts[VECS][3][16];
    UNROLL for (int r = 0; r < VECS; r++) {
        ZERO_TILE(0), ZERO_TILE(1), ZERO_TILE(2);
        UNROLL for (int n = 0; n < count; n += 32) {
            if (r == 0 || count > 32) LOAD_TILE(4, columns + n, 4 * count), LOAD_TILE(5, columns + n + 16, 4 * count);
            LOAD_TILE(6, rows[n] + r, 64 * VECS), MULTIPLY_BYTES(0, 4, u, 6, u), MULTIPLY_BYTES(1, 5, s, 6, u);
            LOAD_TILE(7, rows[n + 16] + r, 64 * VECS), MULTIPLY_BYTES(2, 5, s, 7, s), MULTIPLY_BYTES(1, 4, u, 7, s);
        }
        STORE_TILE(0, parts[r][0], 64), STORE_TILE(2, parts[r][2], 64), STORE_TILE(1, parts[r][1], 64);
    }
    // A part may wrap around, and the whole does not.
    UNROLL for (int c = 0; c < 16; c++) UNROLL for (int r = 0; r < VECS; r++)
        sums[c][r] = TO_FLOATS(AS(vint, AS(vuint, parts[r][0][c]) + AS(vuint, parts[r][1][c] << 8) + AS(vuint, parts[r][2][c] << 16)));
}
