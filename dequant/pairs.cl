// Opens a gathered block's codes into FP16, two weights to a word, as XMX takes them.
#if CODE_BITS
// Under the exponent of 1024, a byte is a half's last digits. A signed one is moved up by 128.
#define ZEROS (SIGNED_CODES ? 0x64806480u : 0x64006400u)

// (halves - ZEROS) * scales + biases, in both halves of each word. Signed codes have no biases.
#if ON_GPU
// The compiler would part the halves and join them again, in five times the instructions. In its virtual assembly,
// one instruction takes a whole register as 2 * LANES halves.
#if LANES == 16
#define WIDE "32"
#define EIGHT_WIDE "256"
#else
#define WIDE "16"
#define EIGHT_WIDE "128"
#endif
#define AS_HALVES(name, count, operand) ".decl " name " v_type=G type=hf num_elts=" count " alias=<" operand ",0>\n"
#define ON_ROW(operation, i, from, rest) operation " (M1_NM, " WIDE ") OUT(" #i ",0)<1> " from "(" #i ",0)<1;1,0> " rest "\n"
#define ON_ROWS(operation, from, rest) ON_ROW(operation, 0, from, rest) ON_ROW(operation, 1, from, rest) ON_ROW(operation, 2, from, rest) \
    ON_ROW(operation, 3, from, rest) ON_ROW(operation, 4, from, rest) ON_ROW(operation, 5, from, rest) ON_ROW(operation, 6, from, rest)    \
    ON_ROW(operation, 7, from, rest)
#define OPERANDS AS_HALVES("OUT", EIGHT_WIDE, "%0") AS_HALVES("CODES", EIGHT_WIDE, "%1") AS_HALVES("SCALES", WIDE, "%2")
INLINE int8 scale_pairs(int8 halves, int scales, int biases) {
    int8 weights;
#if SIGNED_CODES
    __asm__("{\n" OPERANDS ON_ROWS("add", "CODES", "0xe480:hf") ON_ROWS("mul", "OUT", "SCALES(0,0)<1;1,0>") "}\n"
            : "=rw"(weights) : "rw"(halves), "rw"(scales));
#else
    __asm__("{\n" OPERANDS AS_HALVES("BIASES", WIDE, "%3") ON_ROWS("add", "CODES", "0xe400:hf")
            ON_ROWS("mad", "OUT", "SCALES(0,0)<1;1,0> BIASES(0,0)<1;1,0>") "}\n"
            : "=rw"(weights) : "rw"(halves), "rw"(scales), "rw"(biases));
#endif
    return weights;
}
#else
INLINE float16 floats_of(int8 pairs) { return convert_float16(as_half16(pairs)); }
NOINLINE int8 scale_pairs(int8 halves, int scales, int biases) {
    return to_halves(fma(floats_of(halves) - floats_of((int8)ZEROS), floats_of((int8)scales), floats_of((int8)biases)));
}
#endif

INLINE int twice(float x) { return as_int(convert_half2((float2)x)); }

// Sixteen weights, ordered 0 2 1 3 in each four.
INLINE int8 open_part(block_t block, int run, int part) {
    int8 halves;
    UNROLL for (int i = 0; i < 8; i++) halves[i] = codes(block, run, 4 * part + i / 2) >> i % 2 * 8 & 0x00ff00ffu ^ ZEROS;
#if SIGNED_CODES
    return scale_pairs(halves, twice(scale(block, run, part)), 0);
#else
    return scale_pairs(halves, twice(scale(block, run, part)), twice(bias(block, run, part)));
#endif
}
#else
// A sub-group reads sixteen weights of LANES interleaved rows, and orders them likewise.
INLINE int8 open_values(global const uchar *start) {
    return to_halves((float16)(load_values(start), load_values(start + 8 * GROUP_BLOCK_BYTES)).s021346578a9bcedf);
}
#endif
