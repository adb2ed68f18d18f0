// The reader of Q3_K. A block of 256 values has 110 bytes, in this order:
//
//   words 0-7    The third bits. Bit s of byte i belongs to code i of sub-block s.
//   words 8-23   The low two bits of each code. Each 32 bytes hold four sub-blocks, the first in their lowest bits.
//   words 24-25  The low four bits of the 16 scales. Scale i is in byte i % 8. A scale is stored with 32 added.
//   word 26      The upper two bits of the scales. Scale i is in byte i % 4.
//   extra        An FP16 factor of all the scales.
//
// A value is code * scale + bias. The functions below take these indices:
//   sub    a sub-block of 32 values
//   word   a group of four codes in the sub-block, which fills one word once it is unpacked
//   part   a half of the sub-block
// A block is stored as 32-bit words. The bytes that fill no word are its extra bytes.
// ../codes.cl has the interface and the helpers.

INLINE code_t codes(block_t block, int sub, int word) {
    const code_t low_bits = bit_pairs(block, 8, sub, word);
    const code_t third_bit = ((read_code_words(block, word) >> sub) << 2) & 0x04040404u;
    return low_bits | third_bit;
}

INLINE real_t scale(block_t block, int sub, int part) {
    const int i = 2 * sub + part;
    const word_t low_bits = bits_at(block, 24, 8 * (i & 7) + (i >> 3) * 4, 4);
    const word_t high_bits = bits_at(block, 26, 8 * (i & 3) + (i >> 2) * 2, 2);
    return to_real((low_bits | (high_bits << 4)) - 32u) * extra_fp16(block);
}

INLINE real_t bias(block_t block, int sub, int part) {
    return -4 * scale(block, sub, part);
}
