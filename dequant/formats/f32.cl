#if IN_ROWS
INLINE float16 dequantize16(global const uchar *row, uint index) { return vload16(index, (global const float *)row); }
INLINE void quantize(global uchar *row, int index, const float16 *x) { vstore16(*x, index, (global float *)row); }
INLINE float read_one(global const uchar *row, int index) { return ((global const float *)row)[index]; }
INLINE void write_one(global uchar *row, int index, float x) { ((global float *)row)[index] = x; }
#else
INLINE real_t float_value(block_t block) { return from_bits(read_word(block, 0)); }
#endif
