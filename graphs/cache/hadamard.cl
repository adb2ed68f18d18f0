// Multiplies each `order` values of `x` by the orthonormal Hadamard matrix, which is its own inverse. It spreads an
// outlier over its whole block before quantization, and leaves dot products as they are. Order 0 does nothing.
#define BUTTERFLY(x, partners, bit) fma(x, (IOTA16 & bit) != 0 ? (float16)-1 : (float16)1, x.partners)

// The first four rounds, and the scale of all.
INLINE float16 rotate_lanes(float16 v, const int order) {
    v *= 1 / sqrt((float)order);
    v = BUTTERFLY(v, s1032547698badcfe, 1);
    v = BUTTERFLY(v, s23016745ab89efcd, 2);
    v = BUTTERFLY(v, s45670123cdef89ab, 4);
    return BUTTERFLY(v, s89abcdef01234567, 8);
}

INLINE void rotate_vectors(float16 *x, const int n_vectors, const int order) {
    if (!order) return;
    NO_UNROLL for (int i = 0; i < n_vectors; i++) x[i] = rotate_lanes(x[i], order);
    for (int span = 1; span < order / 16; span *= 2)
        NO_UNROLL for (int pair = 0; pair < n_vectors / 2; pair++) {
            int i = 2 * pair - (pair & (span - 1));
            float16 a = x[i], b = x[i + span];
            x[i] = a + b, x[i + span] = a - b;
        }
}
