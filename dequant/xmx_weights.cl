// Dequantizes weights to FP16 in a GPU's registers, two to a word, as the XMX matrix units take them.
// Each work-item has one weight row. A result is 16 weights, in the order 0 2 1 3 within each four, because a word of
// codes splits most cheaply into its even and its odd bytes. The matmul's activations are ordered likewise.
//
// Constants from format.py: CODE_BITS (0 for floating point) and SIGNED_CODES. Constants of the device: LANES, ON_GPU.
#if CODE_BITS
// No instruction converts the codes. A byte below the exponent of 1024 is the FP16 number 1024 + byte, so an XOR with
// this makes two such numbers, from which 1024 is then subtracted. A signed byte is also moved up by 128, to 1152.
#define FP16_OFFSETS (SIGNED_CODES ? 0x64806480u : 0x64006400u)

#if ON_GPU
// Intel's compiler would part the two halves of each word and join them again, in five times the instructions. In its
// virtual assembly, one instruction takes a whole register as 2 * LANES halves. These macros build that text.
#if LANES == 16
#define HALVES_IN_REGISTER "32"
#define HALVES_IN_OPERAND "256"
#else
#define HALVES_IN_REGISTER "16"
#define HALVES_IN_OPERAND "128"
#endif
// clang-format off
// Declares `name` as a view of `operand` that has `count` FP16 numbers.
#define AS_HALVES(name, count, operand) ".decl " name " v_type=G type=hf num_elts=" count " alias=<" operand ",0>\n"
// Sets register `i` of `to` to `operation` of the same register of `from` and the `others`.
#define ON_REGISTER(i, operation, to, from, others) \
    operation " (M1_NM, " HALVES_IN_REGISTER ") " to "(" #i ",0)<1> " from "(" #i ",0)<1;1,0> " others "\n"
#define ON_8_REGISTERS(operation, to, from, others)                                         \
    ON_REGISTER(0, operation, to, from, others) ON_REGISTER(1, operation, to, from, others) \
    ON_REGISTER(2, operation, to, from, others) ON_REGISTER(3, operation, to, from, others) \
    ON_REGISTER(4, operation, to, from, others) ON_REGISTER(5, operation, to, from, others) \
    ON_REGISTER(6, operation, to, from, others) ON_REGISTER(7, operation, to, from, others)

// Returns (halves - FP16_OFFSETS) * scales + biases, in both halves of each word. Signed codes have no biases.
INLINE int8 scale_pairs(int8 halves, int scales, int biases) {
    int8 weights;
#if SIGNED_CODES
    __asm__("{\n"
            AS_HALVES("OUT", HALVES_IN_OPERAND, "%0")
            AS_HALVES("CODES", HALVES_IN_OPERAND, "%1")
            AS_HALVES("SCALES", HALVES_IN_REGISTER, "%2")
            ON_8_REGISTERS("add", "OUT", "CODES", "0xe480:hf")  // Add -1152.
            ON_8_REGISTERS("mul", "OUT", "OUT", "SCALES(0,0)<1;1,0>")
            "}\n"
            : "=rw"(weights) : "rw"(halves), "rw"(scales));
#else
    __asm__("{\n"
            AS_HALVES("OUT", HALVES_IN_OPERAND, "%0")
            AS_HALVES("CODES", HALVES_IN_OPERAND, "%1")
            AS_HALVES("SCALES", HALVES_IN_REGISTER, "%2")
            AS_HALVES("BIASES", HALVES_IN_REGISTER, "%3")
            ON_8_REGISTERS("add", "OUT", "CODES", "0xe400:hf")  // Add -1024.
            ON_8_REGISTERS("mad", "OUT", "OUT", "SCALES(0,0)<1;1,0> BIASES(0,0)<1;1,0>")
            "}\n"
            : "=rw"(weights) : "rw"(halves), "rw"(scales), "rw"(biases));
#endif
    return weights;
}
// clang-format on
#else
INLINE float16 pairs_to_floats(int8 pairs) {
    return convert_float16(as_half16(pairs));
}

// This emulates the assembly on the CPU device.
NOINLINE int8 scale_pairs(int8 halves, int scales, int biases) {
    const float16 integers = pairs_to_floats(halves) - pairs_to_floats((int8)FP16_OFFSETS);
    return to_halves(fma(integers, pairs_to_floats((int8)scales), pairs_to_floats((int8)biases)));
}
#endif

// Returns `x` as FP16 in both halves of a word.
INLINE int fp16_twice(float x) {
    return as_int(convert_half2((float2)x));
}

// Dequantizes the first or second 16 weights, as `part` says, of a sub-block of 32.
INLINE int8 dequantize_for_xmx(block_t block, int sub, int part) {
    int8 halves;
    UNROLL
    for (int i = 0; i < 8; i++) {
        const uint four_codes = codes(block, sub, 4 * part + i / 2);
        const uint two_codes = (four_codes >> (i % 2 * 8)) & 0x00ff00ffu;
        halves[i] = two_codes ^ FP16_OFFSETS;
    }
#if SIGNED_CODES
    return scale_pairs(halves, fp16_twice(scale(block, sub, part)), 0);
#else
    return scale_pairs(halves, fp16_twice(scale(block, sub, part)), fp16_twice(bias(block, sub, part)));
#endif
}
#else
// Loads 16 floating-point weights, from the block of LANES interleaved rows at `start` on.
INLINE int8 load_floats_for_xmx(global const uchar *start) {
    const float16 weights = (float16)(load_values(start), load_values(start + 8 * GROUP_BLOCK_BYTES));
    return to_halves(weights.s021346578a9bcedf);
}
#endif
