// Dequantizes weights to FP16 in a GPU's registers, two to a word, as the XMX matrix units take them.
// Each work-item has one weight row. A result is 16 weights, in the order 0 2 1 3 within each four, because a word of
// codes splits most cheaply into its even and its odd bytes. The matmul's activations are ordered likewise.
//
// Constants from format.py: CODE_BITS (0 for floating point) and SIGNED_CODES. Constants of the device: LANES, ON_GPU.
#if CODE_BITS
// The codes become FP16 with no conversion instruction, as in the Marlin kernels. The FP16 number 1024 has the bits
// 0x6400, and its lowest mantissa bit is worth 1. So 0x6400 ^ code is the number 1024 + code, and subtracting 1024
// leaves the code. FP16_OFFSETS does that for the two 16-bit halves of a word at once. For a signed code it also flips
// the sign bit, which adds 128, and so 1152 is subtracted.
#define FP16_OFFSETS (SIGNED_CODES ? 0x64806480u : 0x64006400u)

#if ON_GPU
// Given OpenCL's half2, Intel's compiler would split each word into its two FP16 numbers ("halves") and join them
// again, in five times the instructions. In its virtual assembly (vISA), one instruction takes a whole register as
// 2 * LANES halves. These macros build that text. In vISA, "(M1_NM, n)" runs an instruction on n elements with no lane
// mask, "X(i,0)" is register i of the variable X, and "<1>" and "<1;1,0>" say that the elements are consecutive.
#if LANES == 16
#define HALVES_IN_REGISTER "32"
#define HALVES_IN_OPERAND "256"
#else
#define HALVES_IN_REGISTER "16"
#define HALVES_IN_OPERAND "128"
#endif
// clang-format off
// Declares `name` as a view of the general registers of `operand`, with `count` FP16 numbers.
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
// Loads 16 floating-point weights of this lane's row. A block is one weight here, and one block of all LANES
// interleaved rows takes GROUP_BLOCK_BYTES. `load_values` reads eight such blocks, beginning at its address.
INLINE int8 load_floats_for_xmx(global const uchar *start) {
    const float16 weights = (float16)(load_values(start), load_values(start + 8 * GROUP_BLOCK_BYTES));
    return to_halves(weights.s021346578a9bcedf);
}
#endif
