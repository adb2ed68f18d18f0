// The fast Walsh-Hadamard transform. It rotates K and V before the cache quantizes them, and Q to match K.
//
// A rotation of `order` multiplies each `order` consecutive values by the orthonormal Hadamard matrix, which is its own
// inverse. That spreads an outlier over its whole block, and leaves dot products as they are. `order` is a power of two
// from 32 on, or 0 for no rotation. This file needs no constants from Python.

// Each lane gets its partner plus its own value, or minus its own value if `bit` is set in the lane's number.
INLINE float16 butterfly(float16 x, float16 partners, const int bit) {
    const float16 signs = (IOTA16 & bit) != 0 ? (float16)-1 : (float16)1;
    return fma(x, signs, partners);
}

// Applies the first four rounds, which stay inside one vector, and the scale of the whole transform.
INLINE float16 rotate_lanes(float16 x, const int order) {
    x *= 1 / sqrt((float)order);
    x = butterfly(x, x.s1032547698badcfe, 1);
    x = butterfly(x, x.s23016745ab89efcd, 2);
    x = butterfly(x, x.s45670123cdef89ab, 4);
    return butterfly(x, x.s89abcdef01234567, 8);
}

// Rotates the 16 * n_vectors values of `x` in place.
INLINE void rotate_vectors(float16 *x, const int n_vectors, const int order) {
    if (!order) {
        return;
    }
    NO_UNROLL
    for (int i = 0; i < n_vectors; i++) {
        x[i] = rotate_lanes(x[i], order);
    }
    // The later rounds pair whole vectors that lie `distance` apart.
    for (int distance = 1; distance < order / 16; distance *= 2) {
        NO_UNROLL
        for (int pair = 0; pair < n_vectors / 2; pair++) {
            // This is `pair` with a 0 inserted at the bit of `distance`.
            const int i = 2 * pair - (pair & (distance - 1));
            const float16 low = x[i];
            const float16 high = x[i + distance];
            x[i] = low + high;
            x[i + distance] = low - high;
        }
    }
}
