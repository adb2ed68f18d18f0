// How a format's reader reaches weights that were repacked for matmul. LANES rows are interleaved: a block holds word 0
// of each row, then word 1 of each, and so on, then each row's head. A vector load, or a sub-group, so reads one word of
// every row from neighbouring bytes. With VECTORS the reader handles all LANES rows at once, and otherwise one.
// With GATHERED it reads a block that is in registers already: lanes_values.cl has the ways to get it there.
#define GROUP_BLOCK_BYTES (LANES * BLOCK_BYTES)
#define HEADS_AT (LANES * (BLOCK_BYTES - EXTRA_BYTES))
#if EXTRA_BYTES == 1
#define HEAD_TYPE uchar
#else
#define HEAD_TYPE ushort
#endif

#if VECTORS
typedef vuint code_t;
typedef vfloat real_t;
typedef CONCAT(ushort, LANES) halves_t;
typedef CONCAT(HEAD_TYPE, LANES) head_t;
INLINE code_t widen_bits(head_t bits) { return __builtin_convertvector(bits, code_t); }
INLINE real_t from_half(halves_t bits) { return __builtin_convertvector(AS(CONCAT(half, LANES), bits), vfloat); }
INLINE real_t low_fp16(code_t bits) { return from_half(__builtin_convertvector(bits, halves_t)); }
INLINE real_t to_real(code_t integer) { return TO_FLOATS(AS(vint, integer)); }
#else
typedef uint code_t;
typedef float real_t;
typedef HEAD_TYPE head_t;
INLINE code_t widen_bits(head_t bits) { return bits; }
INLINE real_t from_half(ushort bits) { return as_half(bits); }
INLINE real_t low_fp16(code_t bits) { return from_half(bits); }
INLINE real_t to_real(code_t integer) { return as_int(integer); }
#endif

#if IN_REGISTERS
typedef struct { code_t words[MAX(BLOCK_BYTES / 4, 1)]; head_t extra; } RegisterBlock;
typedef const RegisterBlock *block_t;
INLINE code_t read_word(block_t block, int word) { return block->words[word]; }
INLINE head_t extra_bits(block_t block) { return block->extra; }
#elif VECTORS
typedef global const uchar *block_t;
INLINE block_t next_block(block_t block, int count) { return block + count * GROUP_BLOCK_BYTES; }
INLINE code_t read_word(block_t block, int word) { return load_lanes((global const uint *)block + word * LANES); }
INLINE head_t extra_bits(block_t block) { return load_lanes((global const HEAD_TYPE *)(block + HEADS_AT)); }
#else
typedef struct { global const uchar *start; int lane; } block_t;
INLINE block_t next_block(block_t block, int count) { return (block_t){block.start + count * GROUP_BLOCK_BYTES, block.lane}; }
INLINE code_t read_word(block_t block, int word) { return ((global const uint *)block.start)[word * LANES + block.lane]; }
INLINE head_t extra_bits(block_t block) { return ((global const HEAD_TYPE *)(block.start + HEADS_AT))[block.lane]; }
#endif

typedef code_t word_t;
INLINE code_t read_code_words(block_t block, int word) { return read_word(block, word); }
INLINE code_t word_number(int word) { return (code_t)(uint)word; }
#if EXTRA_BYTES == 2
INLINE real_t extra_fp16(block_t block) { return from_half(extra_bits(block)); }
#endif
INLINE real_t from_bits(code_t bits) { return __builtin_astype(bits, real_t); }
