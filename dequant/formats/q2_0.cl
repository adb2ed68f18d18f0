// The reader of Q2_0. A block of 64 values has 18 bytes, in this order:
//
//   extra      The FP16 scale.
//   words 0-3  Two bits for each code, in the order of the values, from the lowest bits on. The code 1 stands for zero.
//
// A value is code * scale + bias. The functions below take these indices:
//   sub    a sub-block of 32 values
//   word   a group of four codes in the sub-block, which fills one word once it is unpacked
//   part   a half of the sub-block
// A block is stored as 32-bit words. The bytes that fill no word are its extra bytes.
// ../codes.cl has the interface and the helpers.

// Exchanges the bits under `mask` with those that lie `distance` bits higher.
INLINE word_t swap_bits(word_t bits, const uint mask, const int distance) {
    const word_t differences = (bits ^ (bits >> distance)) & mask;
    return bits ^ differences ^ (differences << distance);
}

INLINE code_t codes(block_t block, int sub, int word) {
    // A stored word is 4 bytes of 4 codes. Transposed, it has neighbouring codes in neighbouring bytes, and four calls
    // share that work.
    const word_t stored = read_word(block, 2 * sub + (word >> 2));
    const word_t transposed = swap_bits(swap_bits(stored, 0x00cc00ccu, 6), 0x0000f0f0u, 12);
    return ((code_t)transposed >> (2u * word_number(word & 3))) & 0x03030303u;
}

INLINE real_t scale(block_t block, int sub, int part) {
    return extra_fp16(block);
}

INLINE real_t bias(block_t block, int sub, int part) {
    return -extra_fp16(block);
}
