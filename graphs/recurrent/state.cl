// A slot holds one sequence's state: the last TAPS - 1 inputs of each channel, and then a KEY x VALUE matrix for each
// value head, in strips of 16 columns. Channels are the queries and keys of the key heads, and then the values.
#define CHANNELS (2 * KEY_HEADS * KEY + VALUE_HEADS * VALUE)
#define TAIL_FLOATS ((TAPS - 1) * CHANNELS)
#define STRIPS (VALUE_HEADS * VALUE / 16)
#define SLOT_FLOATS (TAIL_FLOATS + STRIPS * KEY * 16)

// One sequence's rows take its state from slot `source`, or from zeros if that is -1, to slot `target`, which may be
// the same. A target of -1 marks padding. checkpoints.py has the same fields.
typedef struct { int first_row, n_rows, source, target; } StateUpdate;
#define STATE_PARAMETERS global float *slots, global const uchar *moves
#define MOVE(index) ((global const StateUpdate *)moves)[index]
#define SLOT(index) (slots + (size_t)(index) * SLOT_FLOATS)

// A prepared row holds a token's channels, and then each value head's decay and its rate of learning.
// Value heads are dealt out to the key heads in turn, unless those that share one are ADJACENT.
#define PREPARED_PARAMETERS global const float *prepared, int stride, global const float *skips, global float *out, int out_stride
#define HEAD_OF(strip) ((strip) / (VALUE / 16))
#define QUERY_AT(strip) ((ADJACENT ? HEAD_OF(strip) / (VALUE_HEADS / KEY_HEADS) : HEAD_OF(strip) % KEY_HEADS) * KEY)
#define KEY_AT(strip) (KEY_HEADS * KEY + QUERY_AT(strip))
#define VALUES_AT (2 * KEY_HEADS * KEY)
#define RATES_AT(head) (CHANNELS + 2 * (head))
