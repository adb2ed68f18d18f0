// The reader of TQ2_0. A block of 256 values has 66 bytes, in this order:
//
//   words 0-15  Two bits for each code. The codes 0, 1 and 2 stand for -1, 0 and 1. Each 32 bytes hold four sub-blocks,
//               the first in their lowest bits.
//   extra       The FP16 scale.
//
// A value is code * scale + bias. The functions below take these indices:
//   sub    a sub-block of 32 values
//   word   a group of four codes in the sub-block, which fills one word once it is unpacked
//   part   a half of the sub-block
// A block is stored as 32-bit words. The bytes that fill no word are its extra bytes.
// ../codes.cl has the interface and the helpers.

INLINE code_t codes(block_t block, int sub, int word) {
    return bit_pairs(block, 0, sub, word);
}

INLINE real_t scale(block_t block, int sub, int part) {
    return extra_fp16(block);
}

INLINE real_t bias(block_t block, int sub, int part) {
    return -extra_fp16(block);
}
