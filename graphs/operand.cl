// A run of 32 input values as a matmul reads it. Runs lie in the order [tile of tokens][run][token of the tile].
// Integer codes have a scale for each run, in f32, so that activations may pass FP16's range.
#if OPERAND == HALVES
// XMX takes no runs: first comes each token's factor, and then FP16 values in the order [tile][16 values][token].
// They are ordered 0 2 1 3 in each four, since a word of weights opens into its even and its odd bytes.
#define HALVES_AT(n_tokens) (4 * ROUND_UP(n_tokens, 32))
#elif OPERAND == BFLOATS
// A tile's runs are what AMX loads. Values are ordered as shorts are.
#define WORDS 16
typedef struct { int words[WORDS]; } ActivationBlock;
INLINE uint16 to_bfloats(float16 x) { return (as_uint16(x) + 0x8000u) >> 16; }
#elif OPERAND == FLOATS
#define WORDS 32
typedef struct { float words[WORDS]; } ActivationBlock;
#elif OPERAND == BLOCK_CODES
// For cpu_q4_k.cl. Eight runs share their scale, and codes leave room in a byte for a weight to be added.
// A run's sum of products begins at `start`, or at `paired_start`, so that it ends as one with codes from their middle.
typedef struct { int words[8]; float scale, sum; int start, paired_start; } ActivationBlock;
#else
// Shorts are ordered 0 2 1 3 in each four, since a word of weights opens into its even and its odd bytes.
#define WORDS (OPERAND == SHORTS ? 16 : 8)
// `sum` and `part_sums` are those of the values that the codes stand for: a weight's bias multiplies them.
#if GPU_FAMILY
typedef struct { int words[WORDS]; float scale, sum, part_sums[2]; } ActivationBlock;
#else
typedef struct { int words[WORDS]; float scale, sum; int code_sums[2]; } ActivationBlock;
#endif
#endif
