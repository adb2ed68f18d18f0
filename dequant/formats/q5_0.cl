// The reader of Q5_0. A block of 32 values has 22 bytes, in this order:
//
//   extra      The FP16 scale.
//   word 0     The fifth bit of each code.
//   words 1-4  The low four bits of each code. The low nibbles are codes 0 to 15, and the high ones 16 to 31.
//
// A value is code * scale + bias. The functions below take these indices:
//   sub    a sub-block of 32 values
//   word   a group of four codes in the sub-block, which fills one word once it is unpacked
//   part   a half of the sub-block
// A block is stored as 32-bit words. The bytes that fill no word are its extra bytes.
// ../codes.cl has the interface and the helpers.

INLINE code_t codes(block_t block, int sub, int word) {
    return nibbles(block, 1, word) | fifth_bits(read_word(block, 0), word);
}

INLINE real_t scale(block_t block, int sub, int part) {
    return extra_fp16(block);
}

// The code 16 stands for zero.
INLINE real_t bias(block_t block, int sub, int part) {
    return -16 * extra_fp16(block);
}

// IN_ROWS is set where blocks lie one after another, as in the KV cache. Only that layout has a quantizer.
#if IN_ROWS
// Quantizes the 32 values `x` into block `index` of a KV cache row, as ggml does.
INLINE void quantize(global uchar *row, int index, const float16 *x) {
    global uchar *block = row + index * BLOCK_BYTES;
    const float step = signed_absmax(x) / -16;
    const float inverse = reciprocal(step);
    const int16 first = truncate_to(x[0] * inverse + 16.5f, 31);
    const int16 second = truncate_to(x[1] * inverse + 16.5f, 31);
    store_fp16(block, step);
    store_fifth_bits(block + 2, first, second);
    store_nibbles(block + 6, first, second);
}
#endif
