// The layouts in which a matmul reads its activations (its operand). rowwise.cl and rowwise_gpu.cl write them.
//
// An ActivationBlock is 32 consecutive values of one token, as a Q8_1 block is in ggml. A matmul takes a tile of tokens
// at a time, so blocks lie in the order [tile of tokens][block][token in the tile]. Integer codes have their scale in
// f32, so that activations may exceed FP16's range. WORDS is the number of 32-bit words that hold a block's values.
//
// 16-bit values are stored in the order 0 2 1 3 within each four, because a word of weights unpacks into its even bytes
// and its odd bytes.
//
// Constants from Python:
//   OPERAND     the layout: FLOATS, SHORTS, BYTES, HALVES, BFLOATS or BLOCK_CODES, from Operand in rowwise.py
//   GPU_FAMILY  1 for the GPU's kernels

#if OPERAND == HALVES
// FP16 values for XMX have no blocks. First comes an f32 factor for each token, and from byte HALVES_AT on the values
// follow in the order [tile of tokens][16 values][token in the tile].
#define HALVES_AT(n_tokens) (4 * ROUND_UP(n_tokens, 32))

#elif OPERAND == BFLOATS
// These are BF16 values. The same block of all tokens in a tile is what AMX loads at once.
#define WORDS 16
typedef struct {
    int words[WORDS];
} ActivationBlock;

// Rounds to BF16, and returns each value's bits in the low half of a word.
INLINE uint16 to_bfloats(float16 x) {
    return (as_uint16(x) + 0x8000u) >> 16;
}

#elif OPERAND == FLOATS
#define WORDS 32
typedef struct {
    float words[WORDS];
} ActivationBlock;

#elif OPERAND == BLOCK_CODES
// These are 8-bit codes for the CPU's Q4_K matmul. They differ from BYTES in that eight blocks in a row have the same
// scale, as in ggml's Q8_K, so the matmul can add up a whole Q4_K block in integers.
//
// On some CPUs that matmul uses Winograd's inner product. For codes a, b and weights x, y it computes a * x + b * y as
// (a + y) * (b + x) - a * b - x * y, with one multiplication in place of two. Codes stay within 119 of zero, so that
// adding a weight cannot overflow a byte.
typedef struct {
    int words[8];
    float scale;
    float sum;  // This is the sum of the values that the codes stand for.
    // This is -8 times the sum of the codes. A dot product with weights from 0 to 15 starts from it, and so ends as
    // if they had been from -8 to 7.
    int start;
    // Winograd's inner product starts from this instead, which also takes out its terms a * b.
    int paired_start;
} ActivationBlock;

#else
// These are 16-bit (SHORTS) or 8-bit (BYTES) codes, and a value is code * scale.
#define WORDS (OPERAND == SHORTS ? 16 : 8)
typedef struct {
    int words[WORDS];
    float scale;
    float sum;  // This is the sum of the values that the codes stand for, which a weight's bias multiplies.
#if GPU_FAMILY
    float part_sums[2];  // These are the same sum over the first 16 values and over the last 16.
#else
    int code_sums[2];  // These are the sums of the first 16 codes and of the last 16.
#endif
} ActivationBlock;
#endif
