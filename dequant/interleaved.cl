// How a format's reader reaches weights that were repacked for matmul. rows.cl defines the same names for GGUF's own
// layout, so that one reader in formats/ serves both.
//
// A block is read as 32-bit words, and the one or two bytes that are left over are its "extra" bytes. Repacking
// interleaves a group of LANES weight rows, block by block:
//
//   [word 0 of each row][word 1 of each row] ... [the extra bytes of each row]
//
// One vector load on a CPU, or one sub-group load on a GPU, thus reads the same word of every row of the group.
//
// Constants from format.py:
//   BLOCK_BYTES, EXTRA_BYTES  The size of one row's block, and that size modulo 4.
//   VECTORS                   A call reads all LANES rows as vectors. Otherwise it reads one row.
//   IN_REGISTERS              The block has been loaded into a RegisterBlock already, by interleaved_values.cl.
#define GROUP_BLOCK_BYTES (LANES * BLOCK_BYTES)
#define GROUP_EXTRAS_AT (LANES * (BLOCK_BYTES - EXTRA_BYTES))
#if EXTRA_BYTES == 1
#define EXTRA_SCALAR uchar
#else
#define EXTRA_SCALAR ushort
#endif

// The types, with a lane for each row or for just one row, and the conversions between them.
#if VECTORS
typedef vuint word_t;
typedef vfloat real_t;
typedef CONCAT(ushort, LANES) fp16_bits_t;
typedef CONCAT(EXTRA_SCALAR, LANES) extra_t;

INLINE word_t widen_extra(extra_t bits) {
    return __builtin_convertvector(bits, word_t);
}

INLINE real_t from_fp16_bits(fp16_bits_t bits) {
    return __builtin_convertvector(AS(CONCAT(half, LANES), bits), vfloat);
}

// Takes the low 16 bits as an FP16 number.
INLINE real_t low_fp16(word_t bits) {
    return from_fp16_bits(__builtin_convertvector(bits, fp16_bits_t));
}

// Converts a signed integer.
INLINE real_t to_real(word_t integer) {
    return TO_FLOATS(AS(vint, integer));
}
#else
typedef uint word_t;
typedef float real_t;
typedef EXTRA_SCALAR extra_t;

INLINE word_t widen_extra(extra_t bits) {
    return bits;
}

INLINE real_t from_fp16_bits(ushort bits) {
    return as_half(bits);
}

INLINE real_t low_fp16(word_t bits) {
    return from_fp16_bits(bits);
}

INLINE real_t to_real(word_t integer) {
    return as_int(integer);
}
#endif

// Takes all 32 bits as an FP32 number.
INLINE real_t from_bits(word_t bits) {
    return __builtin_astype(bits, real_t);
}

// A block_t says where a block is. `next_block` moves it along the row by `count` blocks.
#if IN_REGISTERS
typedef struct {
    word_t words[MAX(BLOCK_BYTES / 4, 1)];
    extra_t extra;
} RegisterBlock;
typedef const RegisterBlock *block_t;

INLINE word_t read_word(block_t block, int word) {
    return block->words[word];
}

INLINE extra_t read_extra(block_t block) {
    return block->extra;
}
#elif VECTORS
typedef global const uchar *block_t;

INLINE block_t next_block(block_t block, int count) {
    return block + count * GROUP_BLOCK_BYTES;
}

INLINE word_t read_word(block_t block, int word) {
    return load_lanes((global const uint *)block + word * LANES);
}

INLINE extra_t read_extra(block_t block) {
    return load_lanes((global const EXTRA_SCALAR *)(block + GROUP_EXTRAS_AT));
}
#else
typedef struct {
    global const uchar *start;  // Where the group's block starts.
    int lane;                   // The row within the group.
} block_t;

INLINE block_t next_block(block_t block, int count) {
    return (block_t){block.start + count * GROUP_BLOCK_BYTES, block.lane};
}

INLINE word_t read_word(block_t block, int word) {
    return ((global const uint *)block.start)[word * LANES + block.lane];
}

INLINE extra_t read_extra(block_t block) {
    return ((global const EXTRA_SCALAR *)(block.start + GROUP_EXTRAS_AT))[block.lane];
}
#endif

INLINE word_t extra_bits(block_t block) {
    return widen_extra(read_extra(block));
}

#if EXTRA_BYTES == 2
INLINE real_t extra_fp16(block_t block) {
    return from_fp16_bits(read_extra(block));
}
#endif

// Here a code_t is one word of each row, whereas in rows.cl it is four words of one row.
typedef word_t code_t;

INLINE code_t read_code_words(block_t block, int word) {
    return read_word(block, word);
}

INLINE code_t word_number(int word) {
    return (code_t)(uint)word;
}
