// The kernels of n-gram embeddings that need a sequence's history: the hash of its last tokens, and a dilated causal
// convolution. They follow update.cl.
//
// A slot holds one sequence's history, oldest first:
//   the convolution's last N_PAST_ROWS inputs, as f32 [input][channel]
//   the last NGRAM_SIZE - 1 tokens, as int32
// A sequence starts with inputs of zeros, and with end-of-sequence tokens.
//
// In every function, `row` counts from the sequence's first row in this batch, and is negative in its history.
//
// Constants from Python:
//   NGRAM_SIZE              the length of the longest n-gram, which is also the convolution's dilation
//   HEADS_PER_NGRAM         each length from 2 on has this many heads, and each head reads one row of the table
//   MULTIPLIERS             the hash's factor for each token of an n-gram, the newest first
//   HEAD_SIZES, HEAD_STARTS how many rows of the table each head has, and its first
//   EOS_TOKEN, IMAGE_TOKEN  the first ends an n-gram, and the second stands for a row that is given as an embedding
//   CHANNELS, TAPS          the convolution's width and length. CHANNELS is a multiple of 16
//   SLOT_WORDS              the size of a slot, in units of 4 bytes

#define N_HEADS ((NGRAM_SIZE - 1) * HEADS_PER_NGRAM)
#define N_PAST_ROWS ((TAPS - 1) * NGRAM_SIZE)
#define VECTORS_PER_ROW (CHANNELS / 16)

// `embedding_rows` is not negative for a row that is given as an embedding. It is read only with `has_embeddings`.
typedef struct {
    global const int *tokens;
    global const int *embedding_rows;
    int has_embeddings;
} Tokens;

INLINE global float *past_input(global float *slots, int slot, int row) {
    return slots + (size_t)slot * SLOT_WORDS + (N_PAST_ROWS + row) * CHANNELS;
}

INLINE global int *past_token(global float *slots, int slot, int row) {
    return (global int *)past_input(slots, slot, 0) + NGRAM_SIZE - 1 + row;
}

INLINE int token_at(global float *slots, StateUpdate update, Tokens batch, int row) {
    if (row < 0) {
        return update.source < 0 ? EOS_TOKEN : *past_token(slots, update.source, row);
    }
    const int index = update.first_row + row;
    return batch.has_embeddings && batch.embedding_rows[index] >= 0 ? IMAGE_TOKEN : batch.tokens[index];
}

INLINE float16 input_at(global float *slots, StateUpdate update, global const float *x, int x_stride, int row,
                        int channel) {
    if (row >= 0) {
        return vload16(0, x + (size_t)(update.first_row + row) * x_stride + channel);
    }
    return update.source < 0 ? 0 : vload16(0, past_input(slots, update.source, row) + channel);
}

// Writes the table's row for each head to `indices`, [token][head]. A task is one token. Padding takes row 0.
// The first `n_journaled` tokens are also copied to `journal`.
TASK void ngram_hash(int task, global float *slots, global const uchar *updates, global const int *tokens,
                     global const int *embedding_rows, int has_embeddings, global int *journal, int n_journaled,
                     global int *indices) {
    const ulong multipliers[] = {MULTIPLIERS};
    const ulong head_sizes[] = {HEAD_SIZES};
    const int head_starts[] = {HEAD_STARTS};
    const Tokens batch = {tokens, embedding_rows, has_embeddings};
    const StateUpdate update = find_update(updates, task);
    const int row = task - update.first_row;
    const int newest = token_at(slots, update, batch, row);
    if (task < n_journaled) {
        journal[task] = newest;
    }

    ulong hash = newest * multipliers[0];
    bool has_ended = false;
    UNROLL
    for (int age = 1; age < NGRAM_SIZE; age++) {
        // An earlier end of sequence hides all that came before it. The newest token hides nothing.
        const int token = has_ended ? EOS_TOKEN : token_at(slots, update, batch, row - age);
        has_ended = token == EOS_TOKEN;
        hash ^= token * multipliers[age];
        UNROLL
        for (int i = 0; i < HEADS_PER_NGRAM; i++) {
            const int head = (age - 1) * HEADS_PER_NGRAM + i;
            const int index = head_starts[head] + (int)(hash % head_sizes[head]);
            indices[task * N_HEADS + head] = update.target < 0 ? 0 : index;
        }
    }
}

// Saves a sequence's last tokens in its target slot. A task is one sequence.
// The source slot may be the same. That is safe, because each token is read before it is overwritten.
TASK void ngram_save_tokens(int task, global float *slots, global const uchar *updates, global const int *tokens,
                            global const int *embedding_rows, int has_embeddings) {
    const Tokens batch = {tokens, embedding_rows, has_embeddings};
    const StateUpdate update = read_update(updates, task);
    if (update.target < 0) {
        return;
    }
    UNROLL
    for (int row = 1 - NGRAM_SIZE; row < 0; row++) {
        *past_token(slots, update.target, row) = token_at(slots, update, batch, update.n_rows + row);
    }
}

// Writes SiLU of the convolution of `x` with `taps`, [TAPS][CHANNELS]. A task is 16 channels of one token.
// The first `n_journaled` tokens also copy their inputs to `journal`, whose rows are `stride` apart, as those of `out`.
TASK void ngram_convolve(int task, global float *slots, global const uchar *updates, global const float *x,
                         int x_stride, global const float *taps, global float *journal, int n_journaled,
                         global float *out, int stride) {
    const int token = task / VECTORS_PER_ROW;
    const int channel = task % VECTORS_PER_ROW * 16;
    const size_t at = (size_t)token * stride + channel;
    const StateUpdate update = find_update(updates, token);
    const int row = token - update.first_row;
    if (token < n_journaled) {
        vstore16(input_at(slots, update, x, x_stride, row, channel), 0, journal + at);
    }
    float16 sum = 0;
    UNROLL
    for (int tap = 0; tap < TAPS; tap++) {
        const float16 input = input_at(slots, update, x, x_stride, row - (TAPS - 1 - tap) * NGRAM_SIZE, channel);
        sum = fma(input, vload16(0, taps + tap * CHANNELS + channel), sum);
    }
    vstore16(sum * sigmoid16(sum), 0, out + at);
}

// Saves the convolution's last inputs as ngram_save_tokens saves tokens. A task is 16 channels of one sequence.
TASK void ngram_save_inputs(int task, global float *slots, global const uchar *updates, global const float *x,
                            int x_stride) {
    const StateUpdate update = read_update(updates, task / VECTORS_PER_ROW);
    if (update.target < 0) {
        return;
    }
    const int channel = task % VECTORS_PER_ROW * 16;
    NO_UNROLL
    for (int row = -N_PAST_ROWS; row < 0; row++) {
        const float16 input = input_at(slots, update, x, x_stride, update.n_rows + row, channel);
        vstore16(input, 0, past_input(slots, update.target, row) + channel);
    }
}
