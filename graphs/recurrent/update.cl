// What every kernel with a recurrent state is told of a batch: each sequence's rows, and its slots.

// One sequence's rows of a batch take its state from one slot to another, or to the same.
// StateUpdate in checkpoints.py has the same fields.
typedef struct {
    int first_row;
    int n_rows;
    int source;  // With -1, the sequence starts here.
    int target;  // With -1, the rows are padding.
} StateUpdate;

INLINE StateUpdate read_update(global const uchar *updates, size_t index) {
    return ((global const StateUpdate *)updates)[index];
}

// Returns the update whose rows include `token`.
INLINE StateUpdate find_update(global const uchar *updates, int token) {
    int index = 0;
    while (token >= read_update(updates, index).first_row + read_update(updates, index).n_rows) {
        index++;
    }
    return read_update(updates, index);
}
