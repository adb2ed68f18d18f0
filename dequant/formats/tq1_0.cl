// A byte is a fraction whose digits in base 3 are codes. Stretches of 32, 16 and 4 bytes give their first digits,
// then their second, and so on: five, five and four of them. A half follows.
INLINE word_t four_digits(block_t block, int run, int word) {
    const int past = 8 * run + word - 40, digit = past < 0 ? run : past < 20 ? past >> 2 : past - 20;
    const uint power = digit == 4 ? 81 : 0x1b090301u >> 8 * digit & 255;
    word_t bytes = read_word(block, past < 0 ? word : past < 20 ? 8 + (past & 3) : 12);
    word_t even = (bytes & 0x00ff00ffu) * power & 0x00ff00ffu, odd = (bytes >> 8 & 0x00ff00ffu) * power & 0x00ff00ffu;
    return (even * 3u >> 8 & 0x00030003u) | (odd * 3u & 0x03000300u);
}
INLINE code_t codes(block_t block, int run, int word) { return BY_WORDS(four_digits); }
INLINE real_t scale(block_t block, int run, int part) { return extra_fp16(block); }
INLINE real_t bias(block_t block, int run, int part) { return -extra_fp16(block); }
