// The layouts that the kernels of a recurrent layer share: the gated delta rule (Gated DeltaNet) and Mamba-2's scan.
// It follows update.cl. A sequence starts with a state of zeros.
//
// A token's channels are [queries of the key heads][keys of the key heads][values of the value heads].
//
// A slot holds one sequence's state, in f32:
//   the convolution's state  its last TAPS - 1 inputs, as [input][channel]
//   the recurrent state      a KEY x VALUE matrix for each value head, as [column tile][row][16 columns]
// A column tile is 16 columns of one head's matrix. Tiles are numbered through all heads.
//
// convolve.cl writes a prepared row for each token: [its channels][value head][decay, beta].
//
// Constants from Python:
//   KEY_HEADS, VALUE_HEADS  the numbers of heads. Several value heads may share one key head
//   KEY, VALUE              the head sizes, which are multiples of 16
//   TAPS                    the width of the convolution
//   ADJACENT                1 if value heads that share a key head are neighbours, and 0 if they take key heads in turn
//   MAMBA                   1 for Mamba-2, whose C, B and x are the queries, keys and values here

#define FIRST_VALUE_CHANNEL (2 * KEY_HEADS * KEY)
#define CHANNELS (FIRST_VALUE_CHANNEL + VALUE_HEADS * VALUE)
#define COLUMN_TILES (VALUE_HEADS * VALUE / 16)
#define CONV_STATE_FLOATS ((TAPS - 1) * CHANNELS)
#define SLOT_FLOATS (CONV_STATE_FLOATS + COLUMN_TILES * KEY * 16)

#define STATE_PARAMETERS global float *slots, global const uchar *updates
#define RECURRENCE_PARAMETERS \
    global const float *prepared, int stride, global const float *skips, global float *out, int out_stride

INLINE global float *slot_address(global float *slots, int slot) {
    return slots + (size_t)slot * SLOT_FLOATS;
}

// In the next two, `row` counts from the sequence's first row in this batch. Earlier rows are in its state, or zeros.
INLINE bool has_input(StateUpdate update, int row) {
    return row >= 0 || update.source >= 0;
}

INLINE global const float *input_row(global float *slots, StateUpdate update, global const float *x, int x_stride,
                                     int row) {
    if (row >= 0) {
        return x + (size_t)(update.first_row + row) * x_stride;
    }
    return slot_address(slots, update.source) + (TAPS - 1 + row) * CHANNELS;
}

INLINE int value_head_of(int column_tile) {
    return column_tile / (VALUE / 16);
}

// The next three return offsets in a prepared row.
INLINE int query_offset(int column_tile) {
    const int value_head = value_head_of(column_tile);
    const int key_head = ADJACENT ? value_head / (VALUE_HEADS / KEY_HEADS) : value_head % KEY_HEADS;
    return key_head * KEY;
}

INLINE int key_offset(int column_tile) {
    return KEY_HEADS * KEY + query_offset(column_tile);
}

// A head's beta follows its decay.
INLINE int decay_offset(int value_head) {
    return CHANNELS + 2 * value_head;
}
