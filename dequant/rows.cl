// How a format's reader reaches blocks that lie one after another, as in a file or a cache page.
// One call of `codes` gives four words: 16 neighbouring codes. Blocks are only aligned to two bytes.
typedef global const uchar *block_t;
typedef uint4 code_t;
typedef uint word_t;
typedef float real_t;

INLINE block_t word_address(block_t block, int word) { return block + (EXTRA_AT ? 0 : EXTRA_BYTES) + 4 * word; }
INLINE code_t read_code_words(block_t block, int word) { return as_uint4(vload16(0, word_address(block, word))); }
INLINE word_t read_word(block_t block, int word) { return as_uint(vload4(0, word_address(block, word))); }
INLINE code_t word_number(int word) { return (uint4)(0, 1, 2, 3) + (uint)word; }
INLINE real_t extra_fp16(block_t block) { return as_half(*(global const ushort *)(block + EXTRA_AT)); }
INLINE uchar extra_bits(block_t block) { return block[EXTRA_AT]; }  // of a head of one byte
INLINE word_t widen_bits(uchar bits) { return bits; }
INLINE real_t from_bits(word_t bits) { return as_float(bits); }
INLINE real_t low_fp16(word_t bits) { return as_half((ushort)bits); }
INLINE real_t to_real(word_t integer) { return as_int(integer); }

// What the writers share. A block's 32 values come as two vectors.
INLINE float reciprocal(float scale) { return scale == 0 ? 0 : 1 / scale; }
INLINE void put_half(global uchar *at, float value) { vstore_half_rte(value, 0, (global half *)at); }
INLINE float highest(const float16 *x) { return max16(MAX(x[0], x[1])); }
INLINE float lowest(const float16 *x) { return -max16(-MIN(x[0], x[1])); }

// The value of largest magnitude. If it occurs with both signs, the first one counts.
INLINE float extreme(const float16 *x) {
    float high = highest(x), low = lowest(x);
    if (high != -low) return high > -low ? high : low;
    float first = high;
    UNROLL for (int i = 31; i >= 0; i--) first = fabs(x[i / 16][i % 16]) == high ? x[i / 16][i % 16] : first;
    return first;
}

INLINE int16 truncate_to(float16 x, int limit) { return min(convert_int16(x), limit); }
INLINE void put_nibbles(global uchar *at, int16 first, int16 second) {
    vstore16(convert_uchar16((first & 15) | second << 4), 0, at);
}
INLINE void put_fifth_bits(global uchar *at, int16 first, int16 second) {
    int16 bits = (first >> 4 | (second >> 4) << 16) << IOTA16;
    int8 eight = bits.lo | bits.hi;
    int4 four = eight.lo | eight.hi;
    vstore4(as_uchar4(four.x | four.y | four.z | four.w), 0, at);
}
