// How a format's reader reaches blocks that lie one after another, as they do in a GGUF file or a KV cache page.
// interleaved.cl defines the same names for repacked weights, so that one reader in formats/ serves both layouts.
//
// A block is read as 32-bit words. The one or two bytes that are left over are its "extra" bytes. They come before the
// words if EXTRA_AT is 0, and otherwise after them. Blocks are aligned to two bytes at the most, so words are loaded as
// bytes.
//
// Constants from format.py: EXTRA_AT and EXTRA_BYTES.
typedef global const uchar *block_t;
typedef uint word_t;   // One word of a block.
typedef uint4 code_t;  // Four neighbouring words of codes, a byte for each code.
typedef float real_t;  // A scale or a bias.

INLINE block_t word_address(block_t block, int word) {
    const int words_at = EXTRA_AT ? 0 : EXTRA_BYTES;
    return block + words_at + 4 * word;
}

INLINE word_t read_word(block_t block, int word) {
    return as_uint(vload4(0, word_address(block, word)));
}

// Reads four words, from `word` on.
INLINE code_t read_code_words(block_t block, int word) {
    return as_uint4(vload16(0, word_address(block, word)));
}

// Returns the number of each of the four words that start at `word`.
INLINE code_t word_number(int word) {
    return (uint4)(0, 1, 2, 3) + (uint)word;
}

// Reads two extra bytes as an FP16 number.
INLINE real_t extra_fp16(block_t block) {
    return as_half(*(global const ushort *)(block + EXTRA_AT));
}

// Reads a single extra byte.
INLINE word_t extra_bits(block_t block) {
    return block[EXTRA_AT];
}

// Takes the low 16 bits as an FP16 number.
INLINE real_t low_fp16(word_t bits) {
    return as_half((ushort)bits);
}

// Takes all 32 bits as an FP32 number.
INLINE real_t from_bits(word_t bits) {
    return as_float(bits);
}

// Converts a signed integer.
INLINE real_t to_real(word_t integer) {
    return as_int(integer);
}
