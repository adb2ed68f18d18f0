// The reader of Q6_K. A block of 256 values has 210 bytes, in this order:
//
//   words 0-31   The low four bits of each code. Each 64 bytes hold four sub-blocks: the first two in their low
//                nibbles, and the other two in their high ones.
//   words 32-47  The upper two bits of each code. Each 32 bytes hold four sub-blocks, the first in their lowest bits.
//   words 48-51  A signed byte of scale for each 16 values.
//   extra        An FP16 factor of all the scales.
//
// A value is code * scale + bias. The functions below take these indices:
//   sub    a sub-block of 32 values
//   word   a group of four codes in the sub-block, which fills one word once it is unpacked
//   part   a half of the sub-block
// A block is stored as 32-bit words. The bytes that fill no word are its extra bytes.
// ../codes.cl has the interface and the helpers.

INLINE code_t codes(block_t block, int sub, int word) {
    const code_t low_words = read_code_words(block, (sub >> 2) * 16 + (sub & 1) * 8 + word);
    const code_t low_bits = (low_words >> ((sub & 2) * 2)) & 0x0f0f0f0fu;
    const code_t high_words = read_code_words(block, 32 + (sub >> 2) * 8 + word);
    const code_t high_bits = ((high_words >> ((sub & 3) * 2)) << 4) & 0x30303030u;
    return low_bits | high_bits;
}

INLINE real_t scale(block_t block, int sub, int part) {
    // The signed byte moves to the top of the word, where it has its sign. The factor 2^-24 undoes the move.
    const int byte = (sub & 1) * 2 + part;
    const word_t shifted = read_word(block, 48 + (sub >> 1)) << (24 - 8 * byte);
    return to_real(shifted & 0xff000000u) * (extra_fp16(block) * 0x1p-24f);
}

// The code 32 stands for zero.
INLINE real_t bias(block_t block, int sub, int part) {
    return -32 * scale(block, sub, part);
}
