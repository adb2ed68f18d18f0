// The layouts in which the scan reads its operands. This file has no kernel, and follows ../cache/block_key.cl.
//
// A word is four signed bytes, or one float if keys are not quantized. A slice is eight words.
//
// Constants from Python:
//   HEADS         the indexer's query heads
//   PADDED_HEADS  that, rounded up to 4 or to a multiple of 8; the extra heads are zero
#define SLICES (INDEX_VALUE_BYTES / 32)

// Eight heads, which are numbered through the whole batch: row * PADDED_HEADS + head. A slice of all eight is XMX's A.
typedef struct {
    int words[SLICES][8][8];
    float scales[8];
    // VNNI takes the keys with 128 added, as unsigned bytes. Sums that start from these cancel that.
    int starts[8];
} QueryTile;

// Where a sequence's keys lie.
typedef struct {
    global const uchar *keys;
    global const int *pages;
    int page_bytes;
    int page_shift;
    int n_blocks;
} BlockKeys;

// Past the last block this repeats the last key, so a tile never reads outside the sequence's pages.
INLINE global const uchar *key_of_block(BlockKeys sequence, int block) {
    block = min(block, sequence.n_blocks - 1);
    const size_t page = sequence.pages[block >> sequence.page_shift];
    return sequence.keys + page * sequence.page_bytes + (block & ((1 << sequence.page_shift) - 1)) * INDEX_KEY_BYTES;
}

INLINE float scale_of_key(global const uchar *key) {
#if INDEX_QUANTIZED
    return *(global const float *)(key + INDEX_VALUE_BYTES);
#else
    return 1;
#endif
}
