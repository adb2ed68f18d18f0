// The reader of TQ1_0. A block of 256 values has 54 bytes, in this order:
//
//   words 0-7   Codes 0 to 159: first digit 0 of all 32 bytes, then digit 1, and so on to digit 4.
//   words 8-11  Codes 160 to 239, from five digits of 16 bytes in the same way.
//   word 12     Codes 240 to 255, from four digits of 4 bytes.
//   extra       The FP16 scale.
//
// A byte divided by 256 is a fraction whose digits in base 3 are codes. The codes 0, 1 and 2 stand for -1, 0 and 1.
//
// A value is code * scale + bias. The functions below take these indices:
//   sub    a sub-block of 32 values
//   word   a group of four codes in the sub-block, which fills one word once it is unpacked
//   part   a half of the sub-block
// A block is stored as 32-bit words. The bytes that fill no word are its extra bytes.
// ../codes.cl has the interface and the helpers.

// Returns digit number `digit` of each of four bytes.
INLINE word_t base3_digits(word_t bytes, int digit) {
    // Multiplying by 3^digit, modulo 256, drops the digits before it. The constant's bytes are 1, 3, 9 and 27.
    const uint power = digit == 4 ? 81 : (0x1b090301u >> (8 * digit)) & 255;
    const word_t even = ((bytes & 0x00ff00ffu) * power) & 0x00ff00ffu;
    const word_t odd = (((bytes >> 8) & 0x00ff00ffu) * power) & 0x00ff00ffu;
    // One more multiplication by 3 carries the digit into the next byte.
    return (((even * 3u) >> 8) & 0x00030003u) | ((odd * 3u) & 0x03000300u);
}

INLINE word_t four_digits(block_t block, int sub, int word) {
    // Codes 0 to 159 are 40 words of codes, and the next 80 are 20.
    const int past_first = 8 * sub + word - 40;
    const int later_digit = past_first < 20 ? past_first >> 2 : past_first - 20;
    const int digit = past_first < 0 ? sub : later_digit;
    const int later_word = past_first < 20 ? 8 + (past_first & 3) : 12;
    return base3_digits(read_word(block, past_first < 0 ? word : later_word), digit);
}

INLINE code_t codes(block_t block, int sub, int word) {
    return WORD_BY_WORD(four_digits, block, sub, word);
}

INLINE real_t scale(block_t block, int sub, int part) {
    return extra_fp16(block);
}

INLINE real_t bias(block_t block, int sub, int part) {
    return -extra_fp16(block);
}
