// Dequantizes weights to FP16 in a GPU's registers, two to a word, as the XMX matrix units take them.
// Each work-item has one weight row. A result is 16 weights, in the order 0 2 1 3 within each four, because a word of
// codes splits most cheaply into its even and its odd bytes. The matmul's activations are ordered likewise.
//
// Constants from format.py: BLOCK_BYTES, CODE_BITS (0 for floating point), SIGNED_CODES, IQ4 and FP4.
// Constants of the device: LANES and ON_GPU. fp16_pairs.cl has the macros for assembly.
#if CODE_BITS
// The codes become FP16 with no conversion instruction, as in the Marlin kernels. The FP16 number 1024 has the bits
// 0x6400, and its lowest mantissa bit is worth 1. So 0x6400 ^ code is the number 1024 + code, and subtracting 1024
// leaves the code. FP16_OFFSETS does that for the two 16-bit halves of a word at once. For a signed code it also flips
// the sign bit, which adds 128, and so 1152 is subtracted.
#define FP16_OFFSETS (SIGNED_CODES ? 0x64806480u : 0x64006400u)
// The bits of a 4-bit float, moved to an FP16 number's sign and lowest exponent bits, are 2^-14 times its value. This
// factor makes that twice its value, which is what the format's scale multiplies.
#define FP4_FACTOR 32768.0f

#if ON_GPU
// clang-format off
// Returns (halves - FP16_OFFSETS) * scales + biases, in both halves of each word. Signed codes have no biases.
// With IQ4 the halves first go through its cubic. With FP4 they are multiplied by FP4_FACTOR, and have no offset.
INLINE int8 scale_pairs(int8 halves, int scales, int biases) {
    int8 weights;
#if SIGNED_CODES || FP4
    __asm__("{\n"
            AS_HALVES("OUT", HALVES_IN_8_REGISTERS, "%0")
            AS_HALVES("CODES", HALVES_IN_8_REGISTERS, "%1")
            AS_HALVES("SCALES", HALVES_IN_REGISTER, "%2")
#if FP4
            ON_8_REGISTERS("mul", "OUT", "CODES", "0x7800:hf")  // Multiply by FP4_FACTOR.
#elif IQ4
            DECLARE_T(HALVES_IN_8_REGISTERS)
            IQ4_CUBIC(0) IQ4_CUBIC(1) IQ4_CUBIC(2) IQ4_CUBIC(3) IQ4_CUBIC(4) IQ4_CUBIC(5) IQ4_CUBIC(6) IQ4_CUBIC(7)
            ON_8_REGISTERS("add", "OUT", "OUT", "0xe480:hf")  // Add -1152.
#else
            ON_8_REGISTERS("add", "OUT", "CODES", "0xe480:hf")  // Add -1152.
#endif
            ON_8_REGISTERS("mul", "OUT", "OUT", "SCALES(0,0)<1;1,0>")
            "}\n"
            : "=rw"(weights) : "rw"(halves), "rw"(scales));
#else
    __asm__("{\n"
            AS_HALVES("OUT", HALVES_IN_8_REGISTERS, "%0")
            AS_HALVES("CODES", HALVES_IN_8_REGISTERS, "%1")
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
#if IQ4
    for (int i = 0; i < 8; i++) {
        halves[i] = iq4_cubic(halves[i]);
    }
#endif
    const float16 values = pairs_to_floats(halves);
    const float16 integers = FP4 ? values * FP4_FACTOR : values - pairs_to_floats((int8)FP16_OFFSETS);
    return to_halves(fma(integers, pairs_to_floats((int8)scales), pairs_to_floats((int8)biases)));
}
#endif

// Returns `x` as FP16 in both halves of a word.
INLINE int fp16_twice(float x) {
    return as_int(convert_half2((float2)x));
}

// Returns codes `byte` and `byte + 2` of a word of four, as `scale_pairs` takes them.
INLINE uint code_pair(block_t block, int sub, int word, int byte) {
#if IQ4
    return iq4_arguments(indices(block, sub, word), byte);
#elif FP4
    const uint floats = indices(block, sub, word);
    const uint high_bytes = (floats << 4) | (floats << 1);
    return (high_bytes << (8 - 8 * byte)) & 0x8e008e00u;
#else
    return ((codes(block, sub, word) >> (8 * byte)) & 0x00ff00ffu) ^ FP16_OFFSETS;
#endif
}

// Dequantizes the first or second 16 weights, as `part` says, of a sub-block of 32.
INLINE int8 dequantize_for_xmx(block_t block, int sub, int part) {
    int8 halves;
    UNROLL
    for (int i = 0; i < 8; i++) {
        halves[i] = code_pair(block, sub, 4 * part + i / 2, i % 2);
    }
#if SIGNED_CODES || FP4
    return scale_pairs(halves, fp16_twice(scale(block, sub, part)), 0);
#else
    return scale_pairs(halves, fp16_twice(scale(block, sub, part)), fp16_twice(bias(block, sub, part)));
#endif
}
#elif BLOCK_BYTES == 1
// Multiplies both halves of each word by SMALL_FP16_FACTOR: see formats/f8_e4m3.cl.
INLINE int8 enlarge_pairs(int8 halves) {
#if ON_GPU
    int8 weights;
    // clang-format off
    __asm__("{\n"
            AS_HALVES("OUT", HALVES_IN_8_REGISTERS, "%0")
            AS_HALVES("SMALL", HALVES_IN_8_REGISTERS, "%1")
            ON_8_REGISTERS("mul", "OUT", "SMALL", "0x5c00:hf")
            "}\n"
            : "=rw"(weights) : "rw"(halves));
    // clang-format on
    return weights;
#else
    return to_halves(convert_float16(as_half16(halves)) * SMALL_FP16_FACTOR);
#endif
}

// Loads 16 weights of this lane's row in F8_E4M3. They become FP16 by moving their bits, and never pass through f32.
INLINE int8 load_floats_for_xmx(global const uchar *start) {
    const char16 bytes = as_char16(intel_sub_group_block_read_uc16(start));
    const short16 shifted = convert_short16(bytes.s021346578a9bcedf) << (short)SMALL_FP16_SHIFT;
    return enlarge_pairs(as_int8(shifted) & (int)(SMALL_FP16_MASK * 0x10001u));
}
#else
// Loads 16 floating-point weights of this lane's row. A block is one weight here, and one block of all LANES
// interleaved rows takes GROUP_BLOCK_BYTES. `load_values` reads eight such blocks, beginning at its address.
INLINE int8 load_floats_for_xmx(global const uchar *start) {
    const float16 weights = (float16)(load_values(start), load_values(start + 8 * GROUP_BLOCK_BYTES));
    return to_halves(weights.s021346578a9bcedf);
}
#endif
