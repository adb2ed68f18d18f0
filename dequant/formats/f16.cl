#if IN_ROWS
INLINE float16 dequantize16(global const uchar *row, uint index) { return vload_half16(index, (global const half *)row); }
INLINE void quantize(global uchar *row, int index, const float16 *x) { vstore_half16_rte(*x, index, (global half *)row); }
INLINE float read_one(global const uchar *row, int index) { return vload_half(index, (global const half *)row); }
INLINE void write_one(global uchar *row, int index, float x) { vstore_half_rte(x, index, (global half *)row); }
#else
INLINE real_t float_value(block_t block) { return extra_fp16(block); }
#endif
