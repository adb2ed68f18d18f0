// The reader of Q1_0. A block of 128 values has 18 bytes, in this order:
//
//   extra      The FP16 scale.
//   words 0-3  A word for each sub-block, whose bit i belongs to value i. A set bit stands for 1, a clear one for -1.
//
// A code is twice its bit. Zero then lies at the code 1, and the kernels need a whole number there.
//
// A value is code * scale + bias. The functions below take these indices:
//   sub    a sub-block of 32 values
//   word   a group of four codes in the sub-block, which fills one word once it is unpacked
//   part   a half of the sub-block
// A block is stored as 32-bit words. The bytes that fill no word are its extra bytes.
// ../codes.cl has the interface and the helpers.

INLINE code_t codes(block_t block, int sub, int word) {
    // The shift moves each bit from bit 4 of its byte to bit 1.
    return fifth_bits(read_word(block, sub), word) >> 3;
}

INLINE real_t scale(block_t block, int sub, int part) {
    return extra_fp16(block);
}

INLINE real_t bias(block_t block, int sub, int part) {
    return -extra_fp16(block);
}
