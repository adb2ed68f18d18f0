// The reader of F8_E4M3: a sign, 4 bits of exponent with a bias of 7, and 3 bits of mantissa. With IN_ROWS the values
// lie one after another, as in a GGUF file. Otherwise they are weights that were repacked for matmul: see
// ../interleaved.cl.
//
// FP16 has one more bit of exponent, and a bias of 15. So with a zero put after its sign, a byte starts an FP16 number
// that is exactly 256 times too small, even if it is subnormal. That needs no table and no comparison.

// The shift leaves a sign-extended byte with two copies of its sign at the top, and the mask clears the second.
#define SMALL_FP16_SHIFT 7
#define SMALL_FP16_MASK 0xbf80
#define SMALL_FP16_FACTOR 256.0f
// This is a macro because it serves both vectors and single values.
#define TO_SMALL_FP16(shorts) (((shorts) << (short)SMALL_FP16_SHIFT) & (short)SMALL_FP16_MASK)

#if IN_ROWS
// Only a magnitude of all ones is NaN.
INLINE float16 from_bytes(char16 bytes) {
    const float16 values = convert_float16(as_half16(TO_SMALL_FP16(convert_short16(bytes)))) * SMALL_FP16_FACTOR;
    return (convert_int16(bytes) & 0x7f) == 0x7f ? (float16)NAN : values;
}

// Returns 16 values, from value 16 * index on.
INLINE float16 dequantize16(global const uchar *row, uint index) {
    return from_bytes(as_char16(vload16(index, row)));
}

INLINE float read_one(global const uchar *row, int index) {
    return from_bytes((char16)as_char(row[index])).s0;
}
#else
// Matmul reads every format by blocks, through `block_t`. Depending on the kernel, that stands for one weight row's
// block or for the same block of several rows, and `real_t` is a float or a vector with a lane for each row.
// In this format a block is one value. It fills no 32-bit word, so it is read as the block's extra byte.
// NaN would be read as 480. It is refused by graphs/finite.py, or in mapped weights by weight_rows_cpu.cl.
INLINE real_t float_value(block_t block) {
#if VECTORS
    const CONCAT(char, LANES) bytes = AS(CONCAT(char, LANES), read_extra(block));
    const CONCAT(short, LANES) shorts = __builtin_convertvector(bytes, CONCAT(short, LANES));
    return from_fp16_bits(AS(fp16_bits_t, TO_SMALL_FP16(shorts))) * SMALL_FP16_FACTOR;
#else
    const ushort extended = as_char(read_extra(block));
    return from_fp16_bits(TO_SMALL_FP16(extended)) * SMALL_FP16_FACTOR;
#endif
}
#endif
