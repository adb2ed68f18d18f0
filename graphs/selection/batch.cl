// What the scan and the top-k share: their parameters, and which blocks a row of the batch may choose from. A row is
// one query. This file has no kernel, and follows ../attention/call.cl, which defines Segment.
//
// Scores are floats without a sign, so their bits are ordered as integers are. That holds for infinity and NaN too.
//
// Constants from Python:
//   SCORE_STEP  `scores_stride` is a multiple of this

// A launch takes a chunk of the batch's rows, from `first_row` on. `scores` is [row of the chunk][block].
// A block has 2^block_shift positions, and a row chooses `budget` blocks.
#define CHUNK_PARAMETERS                                                                                            \
    global const uchar *segments, int n_segments, int block_shift, int budget, int first_row, global float *scores, \
        int scores_stride

// A page has the keys of 2^page_shift blocks. Each `task_rows` rows, up to `end_row`, are a group. Its tiles of blocks
// are dealt out to `n_splits` splits in turn, which gives those equal work at any length.
#define SCAN_PARAMETERS                                                                                           \
    global const uchar *tiles, global const uchar *keys, int page_bytes, global const int *pages, int page_shift, \
        int end_row, int task_rows, int n_splits

// Neighbouring rows that belong to one sequence.
typedef struct {
    int end_row;
    int length_offset;  // A row's number plus this is the sequence's length up to and including that row.
    int pages_offset;
} RowRun;

// Returns the run that starts at `row`, cut off at `end_row`.
INLINE RowRun run_from(global const uchar *segments, int n_segments, int row, int end_row) {
    global const Segment *segment = (global const Segment *)segments;
    NO_UNROLL
    for (int i = 1; i < n_segments && segment->first_row + segment->n_rows <= row; i++) {
        segment++;
    }
    const int segment_end = segment->first_row + segment->n_rows;
    if (segment_end <= row) {
        return (RowRun){end_row, -end_row, 0};
    }
    return (RowRun){min(segment_end, end_row), segment->position + 1 - segment->first_row, segment->pages_offset};
}

// The rows that pad a batch have negative positions, and so get a length of 0.
INLINE int length_at(RowRun run, int row) {
    return max(run.length_offset + row, 0);
}

// Returns the number of blocks that a run must score. It is 0 if even its last row chooses them all.
INLINE int blocks_to_score(RowRun run, int block_shift, int budget) {
    const int n_finished = length_at(run, run.end_row - 1) >> block_shift;
    return n_finished > budget ? n_finished : 0;
}

// Returns the block of a sequence's last position if that block is not finished, and otherwise -1.
INLINE int open_block(int length, int block_shift) {
    return length & ((1 << block_shift) - 1) ? length >> block_shift : -1;
}

// Says which scores are the best: all above `high`, and the first `n_within` of those from `low` to `high`.
typedef struct {
    int low;
    int high;
    int n_within;
} Cutoff;
